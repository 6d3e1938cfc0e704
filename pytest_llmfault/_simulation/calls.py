"""Runs one call of the application, sync or async, and captures how it ends."""

import asyncio
import contextvars
import inspect
import threading
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from pytest_llmfault._clock import Aborted, lineage
from pytest_llmfault._model.code import Definition
from pytest_llmfault._model.errors import Crashed
from pytest_llmfault._model.events import Call
from pytest_llmfault._provider import Provider
from pytest_llmfault._provider.leaving import Leaving
from pytest_llmfault._provider.recorder import Recorder
from pytest_llmfault._simulation import cancelling

__tracebackhide__ = True

# Anything else, such as Ctrl-C or pytest's skip, is not the application's doing.
_CAPTURED = (Exception, Crashed, Aborted, SystemExit, asyncio.CancelledError)


class _Result:
    value: Any = None
    call: Call[Any]
    leaving: Leaving | None = None
    used_loop = False
    had_wrong_arguments = False  # that is the test's mistake, not the application's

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
        if _is_a(value, Iterator):
            self.value = []
            cancelling.drain(value, self.value, self.leaving)  # keeps what came before an error

    @property
    def needs_loop(self) -> bool:
        return _is_a(self.value, Awaitable | AsyncIterator)

    async def finish(self) -> None:
        value, self.value = self.value, None
        self.used_loop = True
        if _is_a(value, Awaitable):
            with cancelling.cancelling_task(self.leaving, is_generator=False):
                value = await value
        if _is_a(value, AsyncIterator):
            self.value = []
            with cancelling.cancelling_task(self.leaving, is_generator=True):
                await cancelling.adrain(value, self.value, self.leaving)
        else:
            self.take(value)

    @property
    def may_be_unwinding(self) -> bool:
        return self.used_loop and self.call.caller_exit is not None


class Caller:
    def __init__(self, provider: Provider, recorder: Recorder) -> None:
        self._provider = provider
        self._recorder = recorder
        self.cancels = cancelling.Cancels()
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
        with self._call(fn, args, kwargs) as result:
            result.begin(fn, args, kwargs)
            if result.needs_loop and loop:
                asyncio.run_coroutine_threadsafe(result.finish(), loop).result()
            elif result.needs_loop:
                if asyncio._get_running_loop() and inspect.iscoroutine(result.value):
                    result.value.close()
                self.complete(result.finish, "run")
        if result.may_be_unwinding and not loop:
            self.complete(cancelling.let_tasks_unwind, "run")
        return result.call

    async def arun(self, fn: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Call[Any]:
        task = asyncio.current_task() if asyncio._get_running_loop() else None
        cancellations = task.cancelling() if task else 0
        with self._call(fn, args, kwargs) as result:
            result.begin(fn, args, kwargs)
            if result.needs_loop:
                self._provider.journal.release_loop()
                await result.finish()
        error = result.call.error
        if isinstance(error, asyncio.CancelledError) and task and task.cancelling() > cancellations:
            raise error
        if result.may_be_unwinding:
            await cancelling.let_tasks_unwind()
        return result.call

    async def load(self, ask: Callable[[str], Any], clients: int, calls: int, ramp: float) -> None:
        """Each client is a task, which gives a sync application a thread of its own."""
        loop, journal = asyncio.get_running_loop(), self._provider.journal
        began, is_async = journal.next_order(), _is_async(ask)
        threads = ThreadPoolExecutor(max_workers=clients, thread_name_prefix="llmfault-client")

        async def client(number: int) -> None:
            await asyncio.sleep(ramp * number / clients)
            for index in range(calls):
                prompt = f"Question {index + 1} from client {number + 1}."
                if is_async:
                    await self.arun(ask, (prompt,), {})
                else:
                    await loop.run_in_executor(threads, partial(self.run, ask, (prompt,), {}, loop))

        try:
            await asyncio.gather(*map(client, range(clients)))
            threads.shutdown()  # they are all idle, unlike after a cancellation
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            journal.loads.append((began, journal.next_order()))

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
    ) -> Iterator[_Result]:
        if not callable(fn):
            if inspect.iscoroutine(fn):
                fn.close()
            raise TypeError(
                f"Expected the function and then its arguments, as in run(ask, 'Hi'): got {fn!r}."
            )
        journal = self._provider.journal
        call = journal.open_call(getattr(fn, "__name__", type(fn).__name__), args, kwargs)
        call.definition = _definition_of(fn)
        result, error = _Result(), None
        token, has_begun = lineage.set(call), False
        try:
            with self._recorder.during_call(), self.cancels.during(call) as result.leaving:
                has_begun = True  # An error before this is ours, and no outcome of the call.
                yield result
        except BaseException as raised:
            error = raised
            if not has_begun or result.had_wrong_arguments or not _is_captured(raised):
                raise
        finally:
            lineage.reset(token)
            result.call = journal.close_call(call, result.value, error)
            self._provider.runaways.note_progress()


def _definition_of(fn: Callable[..., Any]) -> Definition | None:
    fn = inspect.unwrap(fn)
    if isinstance(fn, partial):
        return _definition_of(fn.func)
    if not inspect.isroutine(fn):
        fn = inspect.unwrap(type(fn).__call__)
    code = getattr(fn, "__code__", None)
    return Definition.of(code) if inspect.iscode(code) else None


def _is_a(value: object, kind: Any) -> bool:
    """`isinstance` would also ask for `__class__`, which makes a lazy proxy fetch its object."""
    own = type(value)
    if own in weakref.ProxyTypes or (issubclass(own, Iterator) and issubclass(own, Awaitable)):
        # Such a proxy has every special method, so only its object can tell.
        try:
            own = value.__class__
        except Exception:
            return False
    return issubclass(own, kind)


def _is_captured(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_captured, error.exceptions))
    return isinstance(error, _CAPTURED)


def _is_async(ask: Callable[..., Any]) -> bool:
    return any(
        inspect.iscoroutinefunction(candidate) or inspect.isasyncgenfunction(candidate)
        for candidate in (ask, type(ask).__call__)
    )
