"""Listens to the interpreter, for the logs of the handlers and the lines that run.

Listening has a price, so it begins only once a fault is planned or has struck, and pauses between
calls.
"""

import asyncio
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any, Literal, Self

from pytest_llmfault._model.code import Frame
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.owners import Owner, Owners
from pytest_llmfault._provider import execution
from pytest_llmfault._provider.error_log import note_error
from pytest_llmfault._provider.handlers import RECORDED_ROLES, HandlerLog
from pytest_llmfault._provider.journal import Journal
from pytest_llmfault._provider.lines import LineLog

# Under a trace function, a load or an endless loop would be slow, and by then shows nothing new.
_MOST_TRACED_REQUESTS = 100
# Between calls, or while a request waits, so many new tasks with no other request can only be the
# rounds of idle workers.
_MOST_IDLE_TASKS = 50

_recorders: dict[Journal, "Recorder"] = {}  # those of the simulations that are running

# By file, the SDKs' functions that have been seen to send requests. Nothing is recorded between
# the call of such a function and its request, which is where most of the time goes.
_senders: dict[str, list[CodeType]] = {}


def recorder_of(journal: Journal) -> "Recorder | None":
    return _recorders.get(journal)


class Recorder(execution.ExecutionListener):
    may_go_deaf_in = _senders

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._owners = journal.sources.owners
        self._handlers = HandlerLog(journal)
        self._lines: LineLog | None = None
        self._listens_from: Literal["a plan", "a failure", "never"] = "a plan"
        self._is_wanted = False
        self._keeps_errors = False
        self._open_calls = 0
        self._open_requests: set[int] = set()
        self._traced_requests = 0
        self._idle_tasks = 0
        self._new_frames: dict[tuple[Frame, ...], int] = {}  # as last counted for each path
        self._sleeps: tuple[CodeType, ...] = ()
        self._files_of_sleeps: set[str] = set()

    def __enter__(self) -> Self:
        self.starts = self._sleeps = _sleep_functions()
        self.unwanted_modules = _unwanted_modules(self._owners, self._sleeps)
        self._files_of_sleeps = {code.co_filename for code in self._sleeps}
        for outer in _recorders.values():
            outer.pause()
        _recorders[self._journal] = self
        return self

    def __exit__(self, *exc_info: object) -> None:
        del _recorders[self._journal]
        self.pause()

    def expect_failures(self) -> None:
        self._is_wanted |= self._listens_from == "a plan"

    def record_lines(self, *, waits_for_a_fault: bool = False) -> None:
        """Also records the application's lines, and a library's on the way to a request."""
        self.pause()
        self._lines = LineLog(self._owners, self._journal.lines)
        self.starts, self._is_wanted = None, not waits_for_a_fault
        self._listens_from = "a failure"

    def record_errors(self) -> None:
        """Also keeps each exception in the application, from before its first call."""
        self.record_lines()
        self._keeps_errors = True
        self.join_thread()

    def switch_off(self) -> None:
        self._is_wanted, self._listens_from = False, "never"
        self.pause()

    def join_thread(self) -> None:
        """The current thread is about to start work whose failure it may have to handle."""
        if self._journal not in _recorders:
            return  # A response may be closed long after its simulation has stopped.
        if self._is_wanted and self._traced_requests <= _MOST_TRACED_REQUESTS:
            execution.listen(self)

    def note_new_work(self) -> None:
        """The current thread starts a task, a thread or a job, or takes up such a job."""
        is_at_work = self._open_calls and not self._open_requests
        self._idle_tasks = 0 if is_at_work else self._idle_tasks + 1
        if self._idle_tasks < _MOST_IDLE_TASKS:
            self.join_thread()
        elif self._open_calls:
            execution.spare_thread()  # Whatever ends the request makes it listen again.
        elif self._idle_tasks == _MOST_IDLE_TASKS:
            self.pause()

    def pause(self) -> None:
        execution.stop_listening(self)
        self._handlers.forget_frames()

    def pause_if_idle(self) -> None:
        if not self._open_calls:
            self.pause()

    @contextmanager
    def during_call(self) -> Iterator[None]:
        with self._journal.lock:
            self._open_calls += 1
            self._idle_tasks = 0
            self.join_thread()
        try:
            yield
        finally:
            with self._journal.lock:
                self._open_calls -= 1
                self.pause_if_idle()

    def note_request(self, attempt: Attempt) -> int:
        """Counts the frames at the end of its path that began after the last faulted request."""
        if attempt.via_server:
            return len(attempt.path)  # The code that sent it is not on this stack.
        self._idle_tasks = 0
        self._open_requests.add(attempt.number)
        if attempt.fault:
            self._note_failure(attempt)
        self.join_thread()
        if execution.is_costly():
            self._traced_requests += 1
        if self._traced_requests > _MOST_TRACED_REQUESTS:
            self.pause()
        elif self._is_wanted:
            # Only a stream's reader, or another task, runs before the attempt ends.
            if not attempt.stream and not asyncio._get_running_loop():
                execution.spare_thread()
            frames = self._journal.sources.frames_on_path()
            _note_sender(frames)
            self._follow_lines_of(frames)
            self._new_frames[attempt.path] = self._handlers.note_request(attempt, frames)
        return self._new_frames.get(attempt.path, len(attempt.path))

    def note_end(self, attempt: Attempt) -> None:
        if attempt.via_server:
            return
        self._open_requests.discard(attempt.number)
        if attempt.outcome != "ok" and not attempt.had_enough:
            self._note_failure(attempt)
        self._idle_tasks = 0
        self.join_thread()

    def _note_failure(self, attempt: Attempt) -> None:
        if self._listens_from != "never":
            self._handlers.note_failure(attempt)
            self._is_wanted = True

    def _follow_lines_of(self, frames: list[tuple[FrameType, Owner]]) -> None:
        if self._lines is None:
            return
        for frame, owner in frames:
            if owner.role in ("application", "library"):
                self._lines.note_request_from(frame.f_code)
                execution.follow_lines(frame)

    # The rest of the class is called by the interpreter.

    def wants(self, file: str) -> bool:
        return file in self._files_of_sleeps or self._owners.of(file).role in RECORDED_ROLES

    def wants_exceptions(self, file: str) -> bool:
        return self._owners.of(file).role in RECORDED_ROLES

    def entered(self, frame: FrameType) -> None:
        code = frame.f_code
        if code.co_filename in self._files_of_sleeps:
            if code in self._sleeps:
                self._note_sleep(frame)
        elif self._lines and self._lines.wants(code):
            execution.follow_lines(frame)

    def _note_sleep(self, frame: FrameType) -> None:
        caller = frame.f_back
        role = self._owners.of(caller.f_code.co_filename).role if caller else None
        if role == "plumbing" and frame.f_locals.get("delay") == 0:
            return  # anyio lets other tasks run in this way, as in a middleware's own task.
        if role != "sdk":
            self._handlers.note_sleep(frame)
        elif not asyncio._get_running_loop():
            execution.spare_thread()  # The SDK is about to retry, and no other task can run.

    def met_exception(self, frame: FrameType, error: BaseException) -> None:
        if self._keeps_errors:
            note_error(self._journal, frame, error)
        if self._idle_tasks < _MOST_IDLE_TASKS:
            self._handlers.met_exception(frame, error)

    def reached_line(self, frame: FrameType) -> None:
        self._handlers.reached_line(frame)
        is_busy = self._lines is not None and not self._lines.note(frame)
        if is_busy and not self._handlers.is_handling(frame.f_code):
            execution.unfollow_lines(frame)

    def left(self, frame: FrameType, how: execution.FrameExit, value: Any) -> None:
        self._handlers.left(frame, how)


@lru_cache(maxsize=8)
def _unwanted_modules(owners: Owners, sleeps: tuple[CodeType, ...]) -> set[str]:
    """The set that all recorders with these settings share."""
    return set()


def _note_sender(frames: list[tuple[FrameType, Owner]]) -> None:
    within_the_sdk = [frame for frame, _ in takewhile(lambda pair: pair[1].role == "sdk", frames)]
    if within_the_sdk:
        code = within_the_sdk[-1].f_code
        known = _senders.setdefault(code.co_filename, [])
        if code not in known:
            known.append(code)


def _sleep_functions() -> tuple[CodeType, ...]:
    """`time.sleep` has code only where the simulated clock has replaced it."""
    functions = asyncio.tasks.sleep, threading.Event.wait, type(time.sleep).__call__
    return tuple(function.__code__ for function in functions if hasattr(function, "__code__"))
