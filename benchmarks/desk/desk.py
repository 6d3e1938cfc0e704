"""A support desk with six features, and the usual bugs. The sweep's benchmark records its tests."""

import json
import time

import openai

MODEL = "gpt-4o"
APOLOGY = "Sorry, please try again later."
LOOK_UP = {
    "type": "function",
    "function": {"name": "look_up", "parameters": {"type": "object", "properties": {}}},
}


def user(text):
    return {"role": "user", "content": text}


class Desk:
    def __init__(self):
        self.client = openai.OpenAI()
        self.history = []

    def complete(self, messages, **options):
        reply = self.client.chat.completions.create(model=MODEL, messages=messages, **options)
        return reply.choices[0].message

    def answer(self, question):
        for attempt in range(3):
            try:
                return self.complete([user(question)]).content
            except openai.APIError:
                time.sleep(2**attempt)
        return APOLOGY

    def classify(self, ticket):
        message = self.complete([user(ticket)], response_format={"type": "json_object"})
        return json.loads(message.content)["label"]

    def draft(self, ticket, style):
        text = self.complete([user(f"Draft a reply to: {ticket}")]).content
        if style == "subject":
            return text.splitlines()[0]
        if style == "letter":
            return f"Dear customer,\n{text.strip()}"
        return text

    def summarize(self, ticket):
        create = self.client.chat.completions.create
        for chunk in create(model=MODEL, messages=[user(ticket)], stream=True):
            if chunk.choices and chunk.choices[0].delta.content:
                yield chunk.choices[0].delta.content

    def track(self, question):
        messages = [user(question)]
        for _ in range(5):
            message = self.complete(messages, tools=[LOOK_UP])
            if not message.tool_calls:
                return message.content
            messages.append(message.model_dump(exclude_none=True))
            for call in message.tool_calls:
                found = {"look_up": "shipped"}[call.function.name]
                messages.append({"role": "tool", "tool_call_id": call.id, "content": found})
        raise RuntimeError("The model asked for too many tools.")

    def chat(self, text):
        self.history.append(user(text))
        reply = self.complete(self.history).content
        self.history.append({"role": "assistant", "content": reply})
        return reply
