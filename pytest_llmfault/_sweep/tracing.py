"""Follows one rerun through the application: the calls into it, and what they return.

A test that was not written for this plugin does not say where its application begins or what it
returned, so a trace function finds out.
"""

import dis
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
from pytest_llmfault._model.values import Leaf
from pytest_llmfault._provider.journal import Journal
from pytest_llmfault._sweep.signs import signs_in
from pytest_llmfault._sweep.stacks import OwnCode

_RETURNS = {code for name, code in dis.opmap.items() if name in ("RETURN_VALUE", "RETURN_CONST")}
_PAUSES = {dis.opmap["YIELD_VALUE"], dis.opmap["RESUME"]}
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
    is_raising: bool = False
    # These two are read when the call ends, if it may have had a reply.
    snapshot: Snapshot | None = None
    signs: frozenset[Leaf] = frozenset()


@dataclass
class Trace:
    entries: list[Entry] = field(default_factory=list)
    senders: list[tuple[int, Entry | None]] = field(default_factory=list)  # One for each request.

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


# A task inherits this, so it is part of the call that started it.
_current: ContextVar[Entry | None] = ContextVar("llmfault_entry", default=None)


class Tracer:
    def __init__(self, own: OwnCode, journal: Journal) -> None:
        self.trace = Trace()
        self._own = own
        self._journal = journal
        self._open: dict[FrameType, Entry] = {}
        self._running: dict[Entry, int] = {}  # Each is given with the id of its thread.
        self._is_on, self._thread = False, threading.get_ident()
        self._is_waiting = False
        self._on_call = self._trace_function()

    def start(self) -> None:
        self._before = sys.gettrace(), threading.gettrace()
        self._is_on = True
        _current.set(None)
        threading.settrace(self._on_call)
        sys.settrace(self._on_call)

    def start_at_request(self) -> None:
        """Spares all that comes before the first request, if its callers are all on the stack."""
        self._is_waiting = True

    def _join(self) -> None:
        self._is_waiting = False
        frames = (frame for frame, _ in walk_stack(sys._getframe()))
        below = list(takewhile(lambda frame: frame.f_code not in self._own.codes, frames))
        self.start()
        for frame in reversed(below):
            frame.f_trace = self._on_call(frame, "call", None)

    def stop(self) -> None:
        self._is_waiting = False
        if not self._is_on:
            return
        sys.settrace(self._before[0])
        threading.settrace(self._before[1])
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
        self.trace.senders.append((self._journal.next_order(), self._surrounding_entry()))

    def _trace_function(self) -> Any:
        """This runs for each call in the process, so it is a closure that does little."""
        libraries = self._own.library_files

        def on_call(frame: FrameType, event: str, arg: Any) -> Any:
            return None if frame.f_code.co_filename in libraries else self._enter(frame)

        return on_call

    def _on_event(self, frame: FrameType, event: str, arg: Any) -> Any:
        if entry := self._open.get(frame):
            if event == "exception":
                self._note_error(entry, arg[1])
            elif event == "return":
                self._leave(entry, frame, arg)
        return self._on_event

    def _surrounding_entry(self) -> Entry | None:
        if entry := _current.get():
            return entry
        # A thread inherits nothing, so it is taken to work for a call that is under way elsewhere.
        here = threading.get_ident()
        return next((each for each, thread in [*self._running.items()] if thread != here), None)

    def _enter(self, frame: FrameType) -> Any:
        code = frame.f_code
        # A comprehension belongs to the call that holds it, and tracing a long one is slow.
        if code.co_name in _COMPREHENSIONS and frame not in self._open and _current.get():
            return None
        role = self._own.role_of(code) if self._is_on else None
        if role not in ("application", "helper"):
            return None
        entry = self._open.get(frame)
        if entry is None:
            outer = self._surrounding_entry()
            if outer and (role == "helper" or not outer.is_helper):
                return None
            now, order = self._journal.clock.now, self._journal.next_order()
            entry = Entry(code, _arguments(frame), role == "helper", outer, now, order)
            entry.value = [] if code.co_flags & _YIELDS else None
            self._open[frame] = entry
            self.trace.entries.append(entry)
            frame.f_trace_lines = False
        if entry not in self._running:
            self._running[entry] = threading.get_ident()
            _current.set(entry)
        entry.is_raising = False
        return self._on_event

    def _note_error(self, entry: Entry, error: BaseException) -> None:
        entry.error = error
        # An `await` or a loop that ends well is reported with one of these too.
        entry.is_raising = not isinstance(entry.error, StopIteration | StopAsyncIteration)

    def _leave(self, entry: Entry, frame: FrameType, value: Any) -> None:
        """Python reports a return, a yield, an await and an exception with one event."""
        code = frame.f_code
        instruction = code.co_code[frame.f_lasti]
        if instruction in _PAUSES and (value is not None or not entry.is_raising):
            if type(value).__name__ == "async_generator_wrapped_value":
                entry.value.append(gc.get_referents(value)[0])
            elif code.co_flags & inspect.CO_GENERATOR:
                entry.value.append(value)
            else:
                return  # It awaits something.
        else:
            del self._open[frame]
            entry.ended, entry.end_order = self._journal.clock.now, self._journal.next_order()
            if instruction in _RETURNS:
                entry.error = None
                entry.value = entry.value if code.co_flags & _YIELDS else value
            self._read_result(entry)
        self._running.pop(entry, None)
        _current.set(entry.outer)

    def _read_result(self, entry: Entry) -> None:
        if any((each.end_order or 0) > entry.start_order for each in self._journal.attempts):
            entry.snapshot = Snapshot.of(entry.value)
            entry.signs = signs_in([entry.value, *entry.arguments], self._own)


def _arguments(frame: FrameType) -> list[Any]:
    names, extra, keywords, values = inspect.getargvalues(frame)
    found = [values.get(name) for name in names]
    for rest in values.get(extra or ""), values.get(keywords or ""):
        found += rest.values() if type(rest) is dict else rest if type(rest) is tuple else ()
    return found
