"""Notes where each task and thread was started, so that its requests have a whole path."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from pytest_llmfault._model.code import Frame
from pytest_llmfault._provider.recorder import recorder_of
from pytest_llmfault._provider.sites import origins
from pytest_llmfault._transports import patches

__tracebackhide__ = True


def install() -> None:
    patches.installed.wrap(asyncio.BaseEventLoop, "create_task", _creating_task)
    patches.installed.wrap(ThreadPoolExecutor, "submit", _submitting)
    patches.before(threading.Thread, "start", _note)


def _path() -> tuple[Frame, ...]:
    provider = patches.active_provider()
    if provider is None:
        return ()
    _join_recorder()
    return provider.sources.current_path()


def _join_recorder() -> None:
    """A failure in one thread may be handled in another, which sends no request itself."""
    provider = patches.active_provider()
    if provider and (recorder := recorder_of(provider.journal)):
        recorder.note_new_work()


def _note(actor: object) -> None:
    with suppress(TypeError):  # A thread's class may be a dataclass, which has no hash.
        origins[actor] = _path()


def _creating_task(original: Callable[..., Any]) -> Callable[..., Any]:
    def create_task(*args: Any, **kwargs: Any) -> Any:
        task = original(*args, **kwargs)
        _note(task)
        return task

    return create_task


def _submitting(original: Callable[..., Any]) -> Callable[..., Any]:
    def submit(self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        return original(self, partial(_work, _path(), fn), *args, **kwargs)

    return submit


def _work(origin: tuple[Frame, ...], fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    origins[threading.current_thread()] = origin
    _join_recorder()
    return fn(*args, **kwargs)
