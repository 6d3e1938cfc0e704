import httpx
import openai


def complete(prompt):
    client = openai.OpenAI(timeout=30, max_retries=0)
    return client.responses.create(model="gpt-4o", input=prompt).status


def ask(prompt):
    try:
        return complete(prompt)
    except openai.AuthenticationError:
        return complete(prompt)


def notify():
    return httpx.post("https://hooks.test/notify?channel=support", timeout=None)
