"""Simulated recordings, and the SDK calls that they answer."""

import json
from functools import cache

import openai
import yaml

from pytest_llmfault import LLMFault

URL = "https://api.openai.com/v1/chat/completions"


def question(prompt, **parameters):
    return {"model": "gpt-4o", "messages": [{"role": "user", "content": prompt}], **parameters}


def completion(text):
    message = {"role": "assistant", "content": text}
    return json.dumps(
        {
            "id": "chatcmpl-simulated",
            "object": "chat.completion",
            "created": 0,
            "model": "gpt-4o",
            "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
        },
        ensure_ascii=False,
    )


def events(*parts):
    choices = [{"index": 0, "delta": {"content": part}, "finish_reason": None} for part in parts]
    choices.append({"index": 0, "delta": {}, "finish_reason": "stop"})
    chunk = {"id": "chatcmpl-simulated", "object": "chat.completion.chunk", "model": "gpt-4o"}
    lines = [json.dumps({**chunk, "choices": [choice]}) for choice in choices]
    return "".join(f"data: {line}\n\n" for line in [*lines, "[DONE]"])


def error(message, code=None):
    return json.dumps({"error": {"message": message, "type": "error", "code": code}})


def interaction(request, body, *, status=200, url=URL, headers=()):
    kind = "text/event-stream" if str(body).startswith("data:") else "application/json"
    return {
        "request": {
            "body": request and json.dumps(request),
            "headers": {"content-type": ["application/json"]},
            "method": "POST",
            "uri": url,
        },
        "response": {
            "body": {"string": body},
            "headers": {"content-type": [kind], **dict(headers)},
            "status": {"code": status, "message": "OK"},
        },
    }


def said(prompt, text, **parameters):
    return interaction(question(prompt, **parameters), completion(text))


def document(*interactions):
    return {"interactions": list(interactions), "version": 1}


def as_yaml(*interactions):
    return yaml.safe_dump(document(*interactions), allow_unicode=True)


@cache
def client():
    return openai.OpenAI(api_key="dummy", max_retries=0)


def ask(prompt, via=None, **parameters):
    answer = (via or client()).chat.completions.create(**question(prompt, **parameters))
    if parameters.get("stream"):
        return "".join(chunk.choices[0].delta.content or "" for chunk in answer if chunk.choices)
    return answer.choices[0].message.content


def replay(path, *prompts, **options):
    with LLMFault(cassette=path, **options):
        return [ask(prompt) for prompt in prompts]
