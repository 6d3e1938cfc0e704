"""The smallest application, which the audit can be given as a function or as a factory."""

import openai

client = openai.OpenAI(timeout=30)


def ask(prompt):
    messages = [{"role": "user", "content": prompt}]
    return client.chat.completions.create(model="gpt-4o", messages=messages)


def make_app():
    return ask
