"""Tells requests to an LLM from all other traffic, and reads them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.responses import Chunk, Response
from pytest_llmfault._wire.apis import APIS, content
from pytest_llmfault._wire.apis.base import Api, ParsedRequest
from pytest_llmfault._wire.dialects import speaks
from pytest_llmfault._wire.documents import JSON_TYPE, Json, dump, load
from pytest_llmfault._wire.hosts import Hosts
from pytest_llmfault._wire.listing import LISTING_PATHS, model_list
from pytest_llmfault._wire.tokens import estimate_tokens

_POSTED = tuple(path for api in APIS.values() for path in api.paths + api.counting_paths)
_RETRY_COUNT = re.compile(r"\d{1,9}")
_AWS_ATTEMPT = re.compile(r"attempt=([1-9]\d{0,8})")
_DEPLOYMENT = re.compile(r"/deployments/([^/]+)/")


@lru_cache(maxsize=256)
def may_be_llm(method: str, path: str) -> bool:
    """Whether the body is worth reading."""
    method, path = method.upper(), path.rstrip("/")
    if method != "POST" or not path.endswith(_POSTED):
        return method == "GET" and path.endswith(LISTING_PATHS)
    return any(
        path.endswith(api.paths + api.counting_paths) and api.serves(path) for api in APIS.values()
    )


@lru_cache(maxsize=256)
def apis_at(path: str) -> tuple[Api, ...]:
    """The APIs whose requests for a reply may have this path."""
    path = path.rstrip("/")
    return tuple(
        api
        for api in APIS.values()
        if path.endswith(api.paths) and api.serves(path) and not path.endswith(api.counting_paths)
    )


def recognize(method: str, host: str, path: str, body: bytes, hosts: Hosts) -> Request | None:
    """The request for a reply that this is, or None."""
    return _read(apis_at(path), host, path, body, hosts) if method.upper() == "POST" else None


def side_response(
    method: str,
    host: str,
    path: str,
    body: bytes,
    hosts: Hosts,
    models: Callable[[], Iterable[str]] = tuple,
) -> Response | None:
    """The answer to a request that asks for no reply: a token count, or the list of `models`."""
    method, path = method.upper(), path.rstrip("/")
    if method == "GET" and (listed := model_list(host, path, hosts, models)):
        return _plain(listed)
    counters = [
        api for api in APIS.values() if path.endswith(api.counting_paths) and api.serves(path)
    ]
    if method == "POST" and (request := _read(counters, host, path, body, hosts)):
        return _plain(counters[0].write_token_count(estimate_tokens(request)))
    return None


def _plain(document: object) -> Response:
    return Response(status=200, headers=(JSON_TYPE,), chunks=(Chunk(dump(document)),))


def _parse(
    apis: Sequence[Api], host: str, path: str, body: Json, hosts: Hosts
) -> Iterator[tuple[Api, ParsedRequest]]:
    provider = hosts.provider_of(host)
    for api in apis:
        if (provider == api.owner or api.is_distinctive(body)) and (
            parsed := api.parse(path, body)
        ):
            yield api, parsed
    if not provider or not hosts.is_guarded(host):
        return
    for api in apis:
        if speaks(provider, api.name) and (parsed := api.parse_incomplete(path, body)):
            yield api, parsed


def _read(apis: Sequence[Api], host: str, path: str, raw: bytes, hosts: Hosts) -> Request | None:
    body = load(raw) if apis else None
    if not isinstance(body, dict):
        return None
    try:
        api, parsed = next(_parse(apis, host, path.rstrip("/"), body, hosts))
    except (StopIteration, RecursionError):
        return None
    model = parsed.model
    if not model and (deployment := _DEPLOYMENT.search(path)):
        model = deployment[1]
    if not model and not hosts.is_guarded(host):
        return None
    return Request(
        provider=hosts.provider_of(host) or api.owner,
        host=host,
        path=path,
        api=api.name,
        model=model,
        stream=parsed.stream,
        messages=content.merged(parsed.messages),
        tools=parsed.tools,
        required_tools=tuple(parsed.required_tools),
        tools_forbidden=parsed.tools_forbidden,
        schema=parsed.schema,
        body=body,
    )


def sdk_retry(headers: Mapping[str, str]) -> int:
    """Which of an SDK's own retries a request says that it is, or 0."""
    if attempt := _AWS_ATTEMPT.search(headers.get("amz-sdk-request", "")):
        return int(attempt[1]) - 1
    count = _RETRY_COUNT.fullmatch(headers.get("x-stainless-retry-count", ""))
    return int(count[0]) if count else 0


def has_text(request: Request) -> bool:
    """False if the reply to a model's request is vectors or ranks."""
    return request.api not in APIS or APIS[request.api].has_text
