"""Shows a listener the requests that may be for an LLM, and changes nothing about them."""

import json
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial, wraps
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

import wrapt

from pytest_llmfault import _wire

__tracebackhide__ = True


class Tap:
    """Calls `listener` with each request's method, URL and body, until it is closed.

    It outlasts the harnesses that come and go, so its patches are not among theirs.
    """

    def __init__(self, listener: Callable[[str, str, bytes], None]) -> None:
        self._listener = listener
        self._undo = ExitStack()
        self._closed = False
        wrapt.register_post_import_hook(self._patch_httpx, "httpx2")
        wrapt.register_post_import_hook(self._patch_httpx, "httpx")
        wrapt.register_post_import_hook(self._patch_aiohttp, "aiohttp")

    def close(self) -> None:
        self._closed = True
        self._undo.close()

    def _patch_httpx(self, httpx: ModuleType) -> None:
        def see(request: Any) -> None:
            if _wire.may_be_llm(request.method, request.url.path):
                with suppress(httpx.RequestNotRead):
                    self._listener(request.method, str(request.url), request.content)

        self._patch(httpx.Client, "_send_single_request", see)
        self._patch(httpx.AsyncClient, "_send_single_request", see)

    def _patch_aiohttp(self, aiohttp: ModuleType) -> None:
        def see(method: str, url: object, **options: Any) -> None:
            if _wire.may_be_llm(method, urlsplit(str(url)).path):
                body = options.get("data") or json.dumps(options.get("json"), default=str)
                if isinstance(body, str | bytes):
                    self._listener(
                        method, str(url), body.encode() if isinstance(body, str) else body
                    )

        # Above `_request`, which vcrpy replaces.
        self._patch(aiohttp.ClientSession, "request", see)
        self._patch(aiohttp.ClientSession, "post", partial(see, "POST"))

    def _patch(self, cls: type, name: str, see: Callable[..., None]) -> None:
        if self._closed:
            return
        original = getattr(cls, name)

        @wraps(original)
        def watching(client: object, *args: Any, **kwargs: Any) -> Any:
            with suppress(TypeError, ValueError):  # bad arguments are the library's to refuse
                see(*args, **kwargs)
            return original(client, *args, **kwargs)

        def restore() -> None:
            if getattr(cls, name) is watching:
                setattr(cls, name, original)

        setattr(cls, name, watching)
        self._undo.callback(restore)
