"""Installs the patches for the outermost harness, and removes them after it.

If it leaves a thread at work, they stay until a later harness ends with none left. Meanwhile they
stop that thread's requests, and let every other thread's through.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType

import wrapt

from pytest_llmfault._clock import work_is_left
from pytest_llmfault._intercept import aiohttp_seam, backstop, httpx_seam, logs, patches
from pytest_llmfault._provider import Provider

_LIBRARIES: dict[str, Callable[[ModuleType], None]] = {
    "httpx2": httpx_seam.install,
    "httpx": httpx_seam.install,
    "aiohttp": aiohttp_seam.install,
    "httpcore2": backstop.install_in_httpcore,
    "httpcore": backstop.install_in_httpcore,
    "litellm.rust_bridge.runtime": backstop.install_in_litellm,
    "uvloop": backstop.install_in_uvloop,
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
            patches.undo_all()


def _install() -> None:
    backstop.install()
    logs.install()
    for name, install in _LIBRARIES.items():
        if module := sys.modules.get(name):
            install(module)
        elif name not in _awaited:
            # Importing it ourselves would be slow, and would break `httpx2.alias_httpx()`.
            _awaited.add(name)
            wrapt.register_post_import_hook(partial(_on_import, name), name)


def _on_import(name: str, module: ModuleType) -> None:
    _awaited.discard(name)
    if patches.providers or patches.ended:
        _LIBRARIES[name](module)
