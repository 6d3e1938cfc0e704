"""Installs the patches for the outermost harness, and removes them after it.

If a test leaves a thread running, the patches stay until a later harness ends with no such thread.
Meanwhile they stop that thread's requests, and let every other thread's requests through.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType

import wrapt
from wrapt.importer import ImportHookFinder  # type: ignore[import-untyped]

from pytest_llmfault._clock import work_is_left
from pytest_llmfault._provider import Provider
from pytest_llmfault._transports import (
    aiohttp_patch,
    asgi,
    cloud_sdks,
    guard,
    httpx_patch,
    litellm_rust,
    lm15_patch,
    logs,
    patches,
    postgres,
    spawns,
    urllib3_patch,
)

_LIBRARIES: dict[str, Callable[[ModuleType], None]] = {
    "httpx2": httpx_patch.install,
    "httpx": httpx_patch.install,
    "aiohttp": aiohttp_patch.install,
    "urllib3": urllib3_patch.install,
    "requests": urllib3_patch.install_in_requests,
    "dspy._vendor.lm15.transports": lm15_patch.install,
    "httpcore2": guard.install_in_httpcore,
    "httpcore": guard.install_in_httpcore,
    "litellm.rust_bridge.runtime": litellm_rust.install,
    "starlette.testclient": asgi.install_in_starlette,
    "quart.app": asgi.install_in_quart,
    "botocore.session": cloud_sdks.install_in_botocore,
    "botocore.retries.quota": cloud_sdks.install_in_retry_quota,
    "aiobotocore.session": cloud_sdks.install_in_aiobotocore,
    "google.auth": cloud_sdks.install_in_google_auth,
    "azure.identity": cloud_sdks.install_in_azure_identity,
    "azure.identity.aio": cloud_sdks.install_in_azure_identity,
    "psycopg.generators": postgres.install_in_psycopg,
    "psycopg2": postgres.install_in_psycopg2,
    "uvloop": guard.install_in_uvloop,
    "structlog": logs.install_structlog,
}
_awaited: set[str] = set()


@contextmanager
def intercepting(provider: Provider) -> Iterator[None]:
    patches.providers.append(provider)
    try:
        if len(patches.providers) == 1:
            _install()
        yield
    finally:
        if len(patches.providers) == 1:
            patches.ended[:] = [provider] if work_is_left() else []
        patches.providers.remove(provider)
        if not patches.providers and not patches.ended:
            patches.installed.undo()


def _install() -> None:
    guard.install()
    logs.install()
    spawns.install()
    for name, install in _LIBRARIES.items():
        if module := sys.modules.get(name):
            install(module)
        elif name not in _awaited:
            # Importing it ourselves would be slow, and would break `httpx2.alias_httpx()`.
            _awaited.add(name)
            wrapt.register_post_import_hook(partial(_on_import, name), name)
    # wrapt adds its finder only once, and a test may have restored the list, as pytester does.
    if _awaited and not any(isinstance(each, ImportHookFinder) for each in sys.meta_path):
        sys.meta_path.insert(0, ImportHookFinder())


def _on_import(name: str, module: ModuleType) -> None:
    _awaited.discard(name)
    if patches.providers or patches.ended:
        _LIBRARIES[name](module)
