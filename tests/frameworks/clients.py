"""One question through each client of Bedrock, Vertex, Ollama and Cohere.

Each function takes the server's URL or None, whether to stream, and a timeout. It returns the
reply's text and why it ended. The SDKs' own retries are off.
"""

import json

import anthropic
import boto3
import cohere
import ollama
from botocore.config import Config
from google import genai

CLAUDE = "us.anthropic.claude-haiku-4-5-20251001-v1:0"
MESSAGES = [{"role": "user", "content": "Hi"}]
BLOCKS = [{"role": "user", "content": [{"text": "Hi"}]}]
NO_RETRY = {"request_options": {"max_retries": 0}}
_SESSION = boto3.Session("dummy", "dummy", region_name="us-east-1")


def bedrock(url=None, timeout=60, attempts=1):
    retries = {"total_max_attempts": attempts, "mode": "standard"}
    config = Config(retries=retries, read_timeout=timeout, connect_timeout=timeout)
    return _SESSION.client("bedrock-runtime", endpoint_url=url, config=config)


def converse(url, stream, timeout):
    client = bedrock(url, timeout)
    if not stream:
        reply = client.converse(modelId=CLAUDE, messages=BLOCKS)
        blocks = reply.get("output", {}).get("message", {}).get("content", ())
        return "".join(block["text"] for block in blocks), reply.get("stopReason")
    text, reason = "", None
    for event in client.converse_stream(modelId=CLAUDE, messages=BLOCKS)["stream"]:
        text += event.get("contentBlockDelta", {}).get("delta", {}).get("text", "")
        reason = event.get("messageStop", {}).get("stopReason", reason)
    return text, reason


def invoke(url, stream, timeout):
    client = bedrock(url, timeout)
    body = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 99, "messages": MESSAGES}
    asked = {"modelId": CLAUDE, "body": json.dumps(body)}
    if not stream:
        reply = json.loads(client.invoke_model(**asked)["body"].read())
        return "".join(b["text"] for b in reply.get("content", ())), reply.get("stop_reason")
    events = client.invoke_model_with_response_stream(**asked)["body"]
    deltas = [json.loads(event["chunk"]["bytes"]).get("delta", {}) for event in events]
    reasons = (delta["stop_reason"] for delta in deltas if "stop_reason" in delta)
    return "".join(delta.get("text", "") for delta in deltas), next(reasons, None)


def _claude(client, model, stream):
    with client:
        reply = client.messages.create(model=model, max_tokens=99, messages=MESSAGES, stream=stream)
        if not stream:
            blocks = getattr(reply, "content", None) or ()
            return "".join(block.text for block in blocks), getattr(reply, "stop_reason", None)
        deltas = [event.delta for event in reply if hasattr(event, "delta")]
    reasons = (delta.stop_reason for delta in deltas if hasattr(delta, "stop_reason"))
    return "".join(getattr(delta, "text", "") for delta in deltas), next(reasons, None)


def anthropic_bedrock(url, stream, timeout):
    return _claude(
        anthropic.AnthropicBedrock(base_url=url, max_retries=0, timeout=timeout), CLAUDE, stream
    )


def anthropic_vertex(url, stream, timeout):
    options = {"base_url": url and f"{url}/vertex/v1", "max_retries": 0, "timeout": timeout}
    return _claude(
        anthropic.AnthropicVertex(region="global", project_id="shop", **options),
        "claude-haiku-4-5@20251001",
        stream,
    )


def gemini_vertex(url, stream, timeout):
    options = {"base_url": url and f"{url}/vertex", "timeout": int(timeout * 1000)}
    with genai.Client(
        vertexai=True, project="shop", location="global", http_options=options
    ) as client:
        asked = {"model": "gemini-2.5-flash", "contents": "Hi"}
        models = client.models
        chunks = (
            list(models.generate_content_stream(**asked))
            if stream
            else [models.generate_content(**asked)]
        )
    reason = chunks and chunks[-1].candidates and chunks[-1].candidates[0].finish_reason
    return "".join(chunk.text or "" for chunk in chunks), reason.value if reason else None


def _ollama(reply, stream, text_of):
    lines = list(reply) if stream else [reply]
    return "".join(text_of(line) or "" for line in lines), lines[-1].done_reason


def ollama_chat(url, stream, timeout):
    reply = ollama.Client(url, timeout=timeout).chat("qwen3", MESSAGES, stream=stream)
    return _ollama(reply, stream, lambda line: line.message.content)


def ollama_generate(url, stream, timeout):
    reply = ollama.Client(url, timeout=timeout).generate("qwen3", "Hi", stream=stream)
    return _ollama(reply, stream, lambda line: line.response)


def cohere_chat(url, stream, timeout):
    client = cohere.ClientV2(base_url=url, timeout=timeout)
    asked = {"model": "command-a", "messages": MESSAGES, **NO_RETRY}
    if not stream:
        reply = client.chat(**asked)
        blocks = getattr(reply.message, "content", None) or ()
        return "".join(block.text for block in blocks), reply.finish_reason
    events = list(client.chat_stream(**asked))
    text = "".join(e.delta.message.content.text for e in events if e.type == "content-delta")
    return text, next((e.delta.finish_reason for e in events if e.type == "message-end"), None)


def cohere_chat_v1(url, stream, timeout):
    client = cohere.Client(base_url=url, timeout=timeout)
    asked = {"model": "command-a", "message": "Hi", **NO_RETRY}
    if not stream:
        reply = client.chat(**asked)
        return reply.text or "", reply.finish_reason
    events = list(client.chat_stream(**asked))
    text = "".join(event.text for event in events if event.event_type == "text-generation")
    return text, next((e.finish_reason for e in events if e.event_type == "stream-end"), None)


def ollama_embed(url, stream, timeout):
    return (
        "",
        f"{len(ollama.Client(url, timeout=timeout).embed('nomic', ['a', 'b']).embeddings)} vectors",
    )


def cohere_embed(url, stream, timeout):
    asked = {"model": "embed-v4.0", "texts": ["a", "b"], "input_type": "search_query"}
    reply = cohere.ClientV2(base_url=url, timeout=timeout).embed(
        **asked, embedding_types=["float"], **NO_RETRY
    )
    return "", f"{len(getattr(reply.embeddings, 'float_', None) or ())} vectors"


def cohere_rerank(url, stream, timeout):
    client = cohere.ClientV2(base_url=url and f"{url}/cohere", timeout=timeout)
    reply = client.rerank(model="rerank-v3.5", query="a", documents=["b", "c"], **NO_RETRY)
    return "", f"{len(reply.results or ())} ranks"


TEXT = (
    converse,
    invoke,
    anthropic_bedrock,
    anthropic_vertex,
    gemini_vertex,
    ollama_chat,
    ollama_generate,
    cohere_chat,
    cohere_chat_v1,
)
VECTORS = (ollama_embed, cohere_embed, cohere_rerank)


def outcome(call):
    """What the client made of a call, in a few words."""
    error = call.error
    if error is None:
        text, reason = call.value
        amount = "whole" if "and ends" in text else "part" if "Simulated" in text else "other"
        return f"{amount if text else 'no text'}, {reason}"
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return " ".join(dict.fromkeys((type(error).__name__, response["Error"]["Code"])))
    status = getattr(error, "status_code", None) or getattr(error, "code", None)
    return f"{type(error).__name__} {status}" if status else type(error).__name__
