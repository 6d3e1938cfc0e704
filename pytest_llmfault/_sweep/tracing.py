"""Follows one rerun through the application: the calls into it, and what they return.

A test that was not written for this plugin does not say where its application begins or what it
returned, so we listen to the interpreter to find out.
"""

import gc
import inspect
import sys
import threading
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import takewhile
from math import inf
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any

from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.snapshots import Snapshot
from pytest_llmfault._model.values import flags_in
from pytest_llmfault._provider import execution
from pytest_llmfault._provider.journal import Journal
from pytest_llmfault._sweep.stacks import OwnCode

_YIELDS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_COMPREHENSIONS = {"<genexpr>", "<listcomp>", "<dictcomp>", "<setcomp>"}
# After so many failures in a row there is nothing new to see, and tracing would slow the rest.
_LONGEST_LOOP = 30


@dataclass(eq=False)
class Entry:
    """A call into the application that the application did not make."""

    code: CodeType
    arguments: list[Any]
    # A function among the test files stands for the application only if it calls no other.
    is_helper: bool
    outer: "Entry | None"
    started: float
    start_order: int
    ended: float = inf
    end_order: float = inf
    value: Any = None  # A generator's is the list of its items.
    error: BaseException | None = None
    # This is read when the call ends, if it may have had a reply.
    snapshot: Snapshot | None = None


@dataclass
class Trace:
    entries: list[Entry] = field(default_factory=list)
    senders: list[tuple[int, Entry | None]] = field(default_factory=list)  # One for each request.
    is_whole: bool = True  # False if tracing gave up before the test ended

    @property
    def last_entry(self) -> float:
        """The order at which the last entry began."""
        return max((each.start_order for each in self.entries), default=0) if self.is_whole else inf

    def sender_of(self, attempt: Attempt) -> Entry | None:
        earlier = (entry for order, entry in reversed(self.senders) if order < attempt.start_order)
        return next(earlier, None)

    def reader_of(self, attempt: Attempt) -> Entry | None:
        """The entry in which the reply ended. One call may open a stream, and another read it."""
        sender, end = self.sender_of(attempt), attempt.end_order
        if sender is None or end is None or end < sender.end_order:
            return sender
        readers = (each for each in reversed(self.entries) if not each.is_helper)
        return next((each for each in readers if each.start_order < end < each.end_order), None)


# A task inherits this variable, and so the task is part of the call that started it.
_current: ContextVar[Entry | None] = ContextVar("llmfault_entry", default=None)


class Tracer(execution.ExecutionListener):
    def __init__(self, own: OwnCode, journal: Journal) -> None:
        self.trace = Trace()
        self._own = own
        self._journal = journal
        self._open: dict[FrameType, Entry] = {}
        self._running: dict[Entry, int] = {}  # the id of the thread that runs each
        self._is_on, self._thread = False, threading.get_ident()
        self._is_waiting = False

    def start(self) -> None:
        self._is_on = True
        _current.set(None)
        execution.listen(self)

    def start_at_request(self) -> None:
        """Spares all that comes before the first request, if its callers are all on the stack."""
        self._is_waiting = True

    def _join(self) -> None:
        self._is_waiting = False
        frames = (frame for frame, _ in walk_stack(sys._getframe()))
        below = list(takewhile(lambda frame: frame.f_code not in self._own.codes, frames))
        self.start()
        for frame in reversed(below):
            self.entered(frame)

    def stop(self) -> None:
        self._is_waiting = False
        if not self._is_on:
            return
        execution.stop_listening(self)
        self._is_on = False
        self._open.clear()
        _current.set(None)

    def note_request(self) -> None:
        if self._is_waiting and threading.get_ident() == self._thread:
            self._join()
        latest = self._journal.attempts[-_LONGEST_LOOP:]
        is_looping = len(latest) == _LONGEST_LOOP and all(each.fault for each in latest)
        if is_looping and threading.get_ident() == self._thread:
            self.stop()
            self.trace.is_whole = False
        self.trace.senders.append((self._journal.next_order(), self._surrounding_entry()))

    def wants(self, file: str) -> bool:
        return not file.startswith("<") and self._journal.sources.source_of(file) is not None

    def _surrounding_entry(self) -> Entry | None:
        if entry := _current.get():
            return entry
        # A thread inherits nothing, so it is taken to work for a call that is under way elsewhere.
        here = threading.get_ident()
        return next((each for each, thread in [*self._running.items()] if thread != here), None)

    def entered(self, frame: FrameType) -> None:
        code = frame.f_code
        # A comprehension belongs to the call that holds it, and tracing a long one is slow.
        if code.co_name in _COMPREHENSIONS and frame not in self._open and _current.get():
            return
        role = self._own.kind_of(code) if self._is_on else None
        if role not in ("application", "helper"):
            return
        entry = self._open.get(frame)
        if entry is None:
            outer = self._surrounding_entry()
            if outer and (role == "helper" or not outer.is_helper):
                return
            now, order = self._journal.clock.now, self._journal.next_order()
            entry = Entry(code, _arguments(frame), role == "helper", outer, now, order)
            entry.value = [] if code.co_flags & _YIELDS else None
            self._open[frame] = entry
            self.trace.entries.append(entry)
            execution.follow(frame)
        if entry not in self._running:
            self._running[entry] = threading.get_ident()
            _current.set(entry)

    def met_exception(self, frame: FrameType, error: BaseException) -> None:
        if entry := self._open.get(frame):
            entry.error = error

    def left(self, frame: FrameType, how: execution.FrameExit, value: Any) -> None:
        entry, code = self._open.get(frame), frame.f_code
        if entry is None:
            return
        if how == "yielded":
            if type(value).__name__ == "async_generator_wrapped_value":
                entry.value.append(gc.get_referents(value)[0])
            elif code.co_flags & inspect.CO_GENERATOR:
                entry.value.append(value)
            else:
                return  # It awaits something.
        else:
            del self._open[frame]
            entry.ended, entry.end_order = self._journal.clock.now, self._journal.next_order()
            if how == "returned":
                entry.error = None
                entry.value = entry.value if code.co_flags & _YIELDS else value
            self._read_result(entry)
        self._running.pop(entry, None)
        _current.set(entry.outer)

    def _read_result(self, entry: Entry) -> None:
        if any((each.end_order or 0) > entry.start_order for each in self._journal.attempts):
            entry.snapshot = Snapshot.of(entry.value)
            entry.snapshot.flags = flags_in([entry.value, *entry.arguments], self._is_own_class)

    def _is_own_class(self, kind: type) -> bool:
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        return bool(file and self._own.is_the_users(file))


def _arguments(frame: FrameType) -> list[Any]:
    names, extra, keywords, values = inspect.getargvalues(frame)
    found = [values.get(name) for name in names]
    for rest in values.get(extra or ""), values.get(keywords or ""):
        if type(rest) is dict:
            found += rest.values()
        elif type(rest) is tuple:
            found += rest
    return found
