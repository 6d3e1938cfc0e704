"""Runs one call of the application, sync or async, and captures how it ends."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pytest_llmfault._clock import Aborted, lineage
from pytest_llmfault._model.errors import Crashed
from pytest_llmfault._model.events import Call
from pytest_llmfault._provider import Provider

__tracebackhide__ = True

# All else, such as Ctrl-C or pytest's skip, is not the application's doing.
_CAPTURED = (Exception, Crashed, Aborted, SystemExit, asyncio.CancelledError)


class _Outcome:
    value: Any = None
    call: Call[Any]
    had_wrong_arguments = False  # the test's slip, not the application's

    def begin(self, fn: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> None:
        try:
            value = fn(*args, **kwargs)
        except TypeError as error:
            never_entered = error.__traceback__ is not None and error.__traceback__.tb_next is None
            self.had_wrong_arguments = never_entered and (
                inspect.isfunction(fn) or inspect.ismethod(fn)
            )
            raise
        self.take(value)

    def take(self, value: Any) -> None:
        self.value = value
        if isinstance(value, Iterator):
            self.value = []
            self.value.extend(value)  # keeps what came before an error

    @property
    def needs_loop(self) -> bool:
        return inspect.isawaitable(self.value) or isinstance(self.value, AsyncIterator)

    async def finish(self) -> None:
        value, self.value = self.value, None
        if inspect.isawaitable(value):
            value = await value
        if isinstance(value, AsyncIterator):
            self.value = []
            async for item in value:
                self.value.append(item)
        else:
            self.take(value)


class Caller:
    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._thread = threading.current_thread()
        # One loop for all calls, as in production: an application's locks are tied to it.
        self._runner: asyncio.Runner | None = None

    def close(self) -> None:
        if self._runner:
            self._runner.close()

    def run(
        self,
        fn: Callable[..., Any],
        args: Any,
        kwargs: Mapping[str, Any],
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> Call[Any]:
        """`loop`, on another thread, is where to finish an async call."""
        with self._call(fn, args, kwargs) as outcome:
            outcome.begin(fn, args, kwargs)
            if outcome.needs_loop and loop:
                asyncio.run_coroutine_threadsafe(outcome.finish(), loop).result()
            elif outcome.needs_loop:
                if asyncio._get_running_loop() and inspect.iscoroutine(outcome.value):
                    outcome.value.close()
                self.complete(outcome.finish, "run")
        return outcome.call

    async def arun(self, fn: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Call[Any]:
        task = asyncio.current_task() if asyncio._get_running_loop() else None
        cancellations = task.cancelling() if task else 0
        with self._call(fn, args, kwargs) as outcome:
            outcome.begin(fn, args, kwargs)
            if outcome.needs_loop:
                self._provider.journal.release_loop()
                await outcome.finish()
        error = outcome.call.error
        if isinstance(error, asyncio.CancelledError) and task and task.cancelling() > cancellations:
            raise error
        return outcome.call

    def complete(self, work: Callable[[], Coroutine[Any, Any, None]], method: str) -> None:
        """Does async work on behalf of a sync method of the harness."""
        if asyncio._get_running_loop():
            self._provider.refuse(
                f"{method}() needs an event loop of its own here, and one is running already. "
                f"Write `await llmfault.a{method}(...)` instead."
            )
        if threading.current_thread() is not self._thread:
            asyncio.run(work())
            return
        # With a factory, the runner leaves the thread's current loop alone.
        self._runner = self._runner or asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._runner.run(work(), context=contextvars.copy_context())

    @contextmanager
    def _call(
        self, fn: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]
    ) -> Iterator[_Outcome]:
        if not callable(fn):
            if inspect.iscoroutine(fn):
                fn.close()
            raise TypeError(
                f"Expected the function and then its arguments, as in run(ask, 'Hi'): got {fn!r}."
            )
        journal = self._provider.journal
        call = journal.open_call(getattr(fn, "__name__", type(fn).__name__), args, kwargs)
        outcome, error = _Outcome(), None
        token = lineage.set(call)
        try:
            yield outcome
        except BaseException as raised:
            error = raised
            if outcome.had_wrong_arguments or not _is_captured(raised):
                raise
        finally:
            lineage.reset(token)
            outcome.call = journal.close_call(call, outcome.value, error)
            self._provider.runaways.note_progress()


def _is_captured(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_captured, error.exceptions))
    return isinstance(error, _CAPTURED)
