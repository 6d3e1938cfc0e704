"""The history while it is being written, from any thread."""

import asyncio
import itertools
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from pytest_llmfault._clock import Clock, lineage
from pytest_llmfault._model.code import Definition, HandlerRun, SeenError
from pytest_llmfault._model.commands import CommandResult
from pytest_llmfault._model.copying import with_changes
from pytest_llmfault._model.errors import Crashed
from pytest_llmfault._model.events import (
    Attempt,
    BlockedLoop,
    Call,
    CallerExit,
    Event,
    LogLine,
    ToolRun,
)
from pytest_llmfault._model.faults import Crash
from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.services import ServiceRequest
from pytest_llmfault._model.snapshots import Snapshot
from pytest_llmfault._provider.exceptions import as_raised
from pytest_llmfault._provider.sites import Sources

# Searching a whole fleet's prompts for each request would make a load quadratic.
_MOST_CALLS_SEARCHED = 64


@dataclass(eq=False, slots=True, weakref_slot=True)
class OpenCall:
    """A call in progress. `lineage` carries it to the tasks and threads that it starts."""

    journal: "Journal"
    number: int
    name: str
    inputs: Mapping[int | str, Snapshot]
    started: float
    start_order: int
    actor: int
    # The test itself blocked this event loop, by running sync code on it.
    held_loop: asyncio.AbstractEventLoop | None
    attempts: list[int] = field(default_factory=list)
    caller_exit: CallerExit | None = None
    definition: Definition | None = None

    @property
    def texts(self) -> list[str]:
        return [given.text.casefold() for given in self.inputs.values() if given.text]

    def is_quoted_in(self, request: Request, *, apart_from: "OpenCall | None" = None) -> bool:
        """Whether the request holds an argument, other than inside an argument of `apart_from`."""
        if isinstance(request, ServiceRequest):
            sent = f"{request.path} {request.query} {request.body}".casefold()
        else:
            sent = "\n".join(message.content for message in request.messages).casefold()
        others = apart_from.texts if apart_from else []
        return any(
            sent.count(text) > sum(sent.count(o) * o.count(text) for o in others if o != text)
            for text in self.texts
        )


class Journal:
    def __init__(self, clock: Clock, sources: Sources) -> None:
        self.clock = clock
        self.sources = sources
        self.lock = threading.RLock()
        self.attempts: list[Attempt] = []
        self.tool_runs: list[ToolRun] = []
        self.errors: list[SeenError] = []
        self.logs: list[LogLine] = []
        self.handlers: list[HandlerRun] = []
        self.lines: set[tuple[str, int]] = set()
        self.loads: list[tuple[int, int]] = []
        self.blocked_loops: list[BlockedLoop] = []
        self.unread: set[int] = set()  # the attempts whose reader has not asked for the next chunk
        self.readers: dict[int, int] = {}  # the actor that last waited for each attempt's body
        self.abandoned_calls: set[int | None] = set()  # the calls whose callers have gone away
        self._order = itertools.count(1)
        self._call_numbers = itertools.count(1)
        self._actor_numbers = itertools.count(1)
        self._actors: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self._open_calls: dict[int, OpenCall] = {}
        self._finished_calls: dict[int, tuple[OpenCall, Call[Any]]] = {}

    def next_order(self) -> int:
        return next(self._order)

    def actor(self, sender: object | None = None) -> int:
        """The number of the current task or thread, or of `sender`, a client of our server."""
        loop = asyncio._get_running_loop()
        actor = sender or (loop and asyncio.current_task(loop)) or threading.current_thread()
        number = self._actors.get(actor)
        if number is None:
            number = self._actors[actor] = next(self._actor_numbers)
        return number

    def open_call(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> OpenCall:
        number = next(self._call_numbers)
        loop = asyncio._get_running_loop()
        given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        inputs = {key: Snapshot.of(value) for key, value in given}
        call = OpenCall(
            self, number, name, inputs, self.clock.now, self.next_order(), self.actor(), loop
        )
        self._open_calls[number] = call
        return call

    def close_call(self, call: OpenCall, value: Any, error: BaseException | None) -> Call[Any]:
        if isinstance(error, Exception) and self._has_crashed(call):
            # A framework caught our exception and tripped over it, which a dead process cannot.
            cause, error = error, Crashed("the call was crashed")
            error.__cause__ = cause
        raised = None if error is None else as_raised(error, self.sources)
        snapshot = Snapshot.of(value)
        if type(value) is CommandResult:
            raised = value._failure
            snapshot.files = self._files_with_replies(call, value)
        finished: Call[Any] = Call(
            number=call.number,
            name=call.name,
            definition=call.definition,
            inputs=call.inputs,
            started=call.started,
            ended=self.clock.now,
            raised=raised,
            snapshot=snapshot,
            attempts=self._attempts_of(call),
            start_order=call.start_order,
            end_order=self.next_order(),
            caller_exit=call.caller_exit and self._with_leftovers(call, call.caller_exit),
        )
        self._finished_calls[call.number] = call, finished
        del self._open_calls[call.number]
        return finished

    def _files_with_replies(self, call: OpenCall, result: CommandResult) -> dict[str, str]:
        """The history keeps no other files, since they may be large."""
        attempts = self._attempts_of(call)
        return {
            path: text
            for path, text in result.files.items()
            if any(attempt.is_quoted_in(text) for attempt in attempts)
        }

    def hang_up(self, since: int) -> None:
        """A process has ended, and with it each request that followed attempt number `since`."""
        with self.lock:
            for attempt in self.attempts[since:]:
                changes: dict[str, Any] = {"closed": True}
                if attempt.outcome == "pending":
                    changes |= {
                        "outcome": "cancelled",
                        "ended": self.clock.now,
                        "end_order": self.next_order(),
                        "had_enough": attempt.number in self.unread,
                        "caller_left": attempt.call in self.abandoned_calls,
                    }
                self.attempts[attempt.number - 1] = with_changes(attempt, changes)
                self.unread.discard(attempt.number)

    def _with_leftovers(self, call: OpenCall, caller_exit: CallerExit) -> CallerExit:
        tasks = frozenset(
            number
            for reference in self._actors.keyrefs()
            if isinstance(task := reference(), asyncio.Task) and not task.done()
            if (number := self._actors[task]) != call.actor
        )
        unread = frozenset(self.unread.intersection(call.attempts))
        readers = {a.number: self.readers.get(a.number, a.actor) for a in self._attempts_of(call)}
        awaited = frozenset(number for number, reader in readers.items() if reader in tasks)
        return caller_exit._replace(unread=unread, awaited=awaited - unread, survivors=tasks)

    def _has_crashed(self, call: OpenCall) -> bool:
        since = itertools.takewhile(
            lambda run: run.start_order > call.start_order, reversed(self.tool_runs)
        )
        events: list[Event] = [*self._attempts_of(call), *since]
        return any(
            e.call == call.number and e.fault and isinstance(e.fault.effect, Crash) for e in events
        )

    def events(self) -> tuple[Event, ...]:
        events: list[Event] = [*self.attempts, *self.tool_runs]
        return tuple(sorted(events, key=lambda event: event.start_order))

    def calls(self) -> tuple[Call[Any], ...]:
        """The finished calls, each with its attempts on models, of which some may outlive it."""
        calls = []
        for _, (call, finished) in sorted(self._finished_calls.items()):
            on_models = [sent for sent in self._attempts_of(call) if sent.dependency == "model"]
            calls.append(with_changes(finished, {"attempts": on_models}))
        return tuple(calls)

    def texts_of(self, number: int | None) -> list[str]:
        """The texts that a call was given, in folded case. Empty once it has ended."""
        call = self._open_calls.get(number or 0)
        return call.texts if call else []

    def _attempts_of(self, call: OpenCall) -> list[Attempt]:
        return [self.attempts[number - 1] for number in call.attempts]

    def _inherited_call(self) -> OpenCall | None:
        call = lineage.get(None)
        return call if isinstance(call, OpenCall) and call.journal is self else None

    def call_behind(self, request: Request | None = None) -> OpenCall | None:
        """The call that caused what the current thread or task is doing."""
        inherited = self._inherited_call()
        is_open = inherited is not None and inherited.number in self._open_calls
        if inherited and is_open and not self._may_serve_another(inherited, request):
            return inherited
        # This is a worker that is older than the call it serves, or one that outlived its call.
        candidates = list(self._open_calls.values())
        if request is not None:
            quoted = [
                call for call in candidates if call.is_quoted_in(request, apart_from=inherited)
            ]
            if len(quoted) == 1:
                return quoted[0]
            if not quoted and inherited is not None and inherited.is_quoted_in(request):
                return inherited
        return candidates[0] if len(candidates) == 1 else inherited

    def _may_serve_another(self, call: OpenCall, request: Request | None) -> bool:
        """Whether this may be a worker that `call` started, and that now serves every call."""
        if request is None or not 1 < len(self._open_calls) <= _MOST_CALLS_SEARCHED:
            return False
        return call.actor != self.actor() and not call.is_quoted_in(request)

    def note_log(self, logger: str, level: int, message: str, fields: Mapping[str, object]) -> None:
        call = self.call_behind()
        self.logs.append(
            LogLine(
                at=self.clock.now,
                logger=logger,
                level=level,
                message=message,
                fields={name: Snapshot(value) for name, value in fields.items()},
                call=call.number if call else None,
                order=self.next_order(),
            )
        )

    def release_loop(self) -> None:
        """The current call has turned out to be async, so blocking is its own doing."""
        if call := self._inherited_call():
            call.held_loop = None

    def note_blocked_loop(self, seconds: float) -> None:
        call = self._inherited_call()
        if call is not None and call.held_loop is asyncio._get_running_loop():
            return
        call = self.call_behind()
        self.blocked_loops.append(
            BlockedLoop(
                at=self.clock.now,
                seconds=seconds,
                call=call.number if call else None,
                actor=self.actor(),
                site=self.sources.current_site(),
                path=self.sources.current_path(),
                order=self.next_order(),
            )
        )
