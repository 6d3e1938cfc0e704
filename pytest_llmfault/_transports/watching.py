"""Shows a listener the requests that may be for an LLM, without changing them."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

import wrapt

from pytest_llmfault import _wire
from pytest_llmfault._clock import Patches
from pytest_llmfault._transports.patches import before

__tracebackhide__ = True


class Tap:
    """Calls `listener` with each request's method, URL and body, until it is closed.

    A tap lasts longer than any one harness, so it keeps its own set of patches.
    """

    def __init__(self, listener: Callable[[str, str, bytes], None]) -> None:
        self._listener = listener
        self._patches = Patches()
        self._closed = False
        wrapt.register_post_import_hook(self._patch_httpx, "httpx2")
        wrapt.register_post_import_hook(self._patch_httpx, "httpx")
        wrapt.register_post_import_hook(self._patch_aiohttp, "aiohttp")
        wrapt.register_post_import_hook(self._patch_botocore, "botocore.httpsession")

    def close(self) -> None:
        self._closed = True
        self._patches.undo()

    def _patch_httpx(self, httpx: ModuleType) -> None:
        def see(request: Any, **options: object) -> None:
            if _wire.may_be_llm(request.method, request.url.path):
                with suppress(httpx.RequestNotRead):
                    self._listener(request.method, str(request.url), request.content)

        # This lies above `_send_single_request`, which vcrpy 6 and 7 replace.
        self._patch(httpx.Client, "_send_handling_redirects", see)
        self._patch(httpx.AsyncClient, "_send_handling_redirects", see)

    def _patch_aiohttp(self, aiohttp: ModuleType) -> None:
        def see(method: str, url: object, **options: Any) -> None:
            if _wire.may_be_llm(method, urlsplit(str(url)).path):
                body = options.get("data") or json.dumps(options.get("json"), default=str)
                if isinstance(body, str | bytes):
                    self._listener(
                        method, str(url), body.encode() if isinstance(body, str) else body
                    )

        # These lie above `_request`, which vcrpy replaces.
        self._patch(aiohttp.ClientSession, "request", see)
        self._patch(aiohttp.ClientSession, "post", partial(see, "POST"))

    def _patch_botocore(self, httpsession: ModuleType) -> None:
        def see(request: Any) -> None:
            body = request.body.encode() if isinstance(request.body, str) else request.body
            if isinstance(body, bytes) and _wire.may_be_llm(
                request.method, urlsplit(request.url).path
            ):
                self._listener(request.method, request.url, body)

        self._patch(httpsession.URLLib3Session, "send", see)

    def _patch(self, cls: type, name: str, see: Callable[..., None]) -> None:
        def hook(client: object, *args: Any, **kwargs: Any) -> None:
            # Leave it to the library to refuse bad arguments.
            with suppress(TypeError, ValueError):
                see(*args, **kwargs)

        if not self._closed:
            before(cls, name, hook, self._patches)
