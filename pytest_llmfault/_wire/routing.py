"""Tells requests to an LLM from all other traffic, and reads them."""

import re

from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.responses import Chunk, Response
from pytest_llmfault._wire.apis import APIS, content
from pytest_llmfault._wire.apis.base import Api
from pytest_llmfault._wire.dialects import dialect_named
from pytest_llmfault._wire.documents import JSON_TYPE, dump, load
from pytest_llmfault._wire.hosts import Hosts
from pytest_llmfault._wire.tokens import estimate_tokens

_POSTED = tuple(path for api in APIS.values() for path in api.paths + api.counting_paths)
_DEPLOYMENT = re.compile(r"/deployments/([^/]+)/")


def may_be_llm(method: str, path: str) -> bool:
    """Whether the body is worth reading."""
    endings = {"POST": _POSTED, "GET": ("/models",)}.get(method.upper(), ())
    return path.rstrip("/").endswith(endings)


def recognize(method: str, host: str, path: str, body: bytes, hosts: Hosts) -> Request | None:
    """The request for a reply that this is, or None."""
    if method.upper() == "POST":
        for api in APIS.values():
            if path.rstrip("/").endswith(api.paths):
                return _read(api, host, path, body, hosts)
    return None


def side_response(method: str, host: str, path: str, body: bytes, hosts: Hosts) -> Response | None:
    """The answer to a request that asks for no reply: a token count, or the list of models."""
    method, path = method.upper(), path.rstrip("/")
    if method == "GET" and path.endswith("/models"):
        provider = hosts.provider_of(host)
        if provider and (hosts.is_guarded(host) or path == "/v1/models"):
            return _plain(dialect_named(provider).model_list)
    for api in APIS.values():
        counting = method == "POST" and path.endswith(api.counting_paths)
        if counting and (request := _read(api, host, path, body, hosts)):
            return _plain(api.write_token_count(estimate_tokens(request)))
    return None


def _plain(document: object) -> Response:
    return Response(status=200, headers=(JSON_TYPE,), chunks=(Chunk(dump(document)),))


def _read(api: Api, host: str, path: str, raw: bytes, hosts: Hosts) -> Request | None:
    body = load(raw)
    try:
        asked = api.parse(path.rstrip("/"), body) if isinstance(body, dict) else None
    except RecursionError:
        return None
    if asked is None:
        return None
    model = asked.model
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
        stream=asked.stream,
        messages=content.merged(asked.messages),
        tools=asked.tools,
        required_tools=tuple(asked.required_tools),
        tools_forbidden=asked.tools_forbidden,
        schema=asked.schema,
        body=body,
    )
