"""What OpenAI refuses in a request for embeddings."""

from collections.abc import Iterator

from pytest_llmfault._wire.apis.embeddings import inputs_of
from pytest_llmfault._wire.rules.base import Facts, RequestRule, Sent, body_where, fewest_tokens
from pytest_llmfault._wire.rules.chat import OPENAI, invalid, missing

_MODELS = ("text-embedding-3-small", "text-embedding-3-large", "text-embedding-ada-002")
_MOST_INPUTS = 2048
_MOST_TOKENS_IN_ONE = 8192
_MOST_TOKENS_IN_ALL = 300_000


def _sizes(sent: Sent) -> Iterator[int]:
    for item in inputs_of(sent.body):
        yield len(item) if isinstance(item, list) else fewest_tokens(str(item))


def _long_inputs(sent: Sent) -> Iterator[Facts]:
    limit = _MOST_TOKENS_IN_ONE
    return ({"limit": limit, "requested": size} for size in _sizes(sent) if size > limit)


def _long_batch(sent: Sent) -> Iterator[Facts]:
    if (size := sum(_sizes(sent))) > _MOST_TOKENS_IN_ALL:
        yield {"limit": _MOST_TOKENS_IN_ALL, "requested": size}


RULES = (
    RequestRule(
        "`input` is missing",
        body_where(lambda body: body.get("input") is None),
        missing("input"),
        "documented",
        OPENAI,
    ),
    RequestRule(
        "An input is empty",
        body_where(lambda body: body.get("input") == [] or "" in inputs_of(body)),
        invalid("Invalid 'input': input cannot be an empty string.", param="input"),
        "documented",
        OPENAI,
        _MODELS,
    ),
    RequestRule(
        "There are over 2,048 inputs",
        body_where(lambda body: len(inputs_of(body)) > _MOST_INPUTS),
        invalid("Invalid 'input': array length must be 2048 or less.", param="input"),
        "documented",
        OPENAI,
        _MODELS,
    ),
    RequestRule(
        "One input has over 8,192 tokens",
        _long_inputs,
        "context_overflow",
        "documented",
        OPENAI,
        _MODELS,
        kind="context_overflow",
    ),
    RequestRule(
        "All inputs have over 300,000 tokens",
        _long_batch,
        invalid(
            "Requested {requested} tokens, max {limit} tokens per request", "max_tokens_per_request"
        ),
        "documented",
        OPENAI,
        _MODELS,
        kind="request_too_large",
    ),
)
