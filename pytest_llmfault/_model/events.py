"""What happened in a run. Times are seconds on the harness's clock.

Many events share one simulated instant, so `start_order` and `end_order` number every start and
end in the order in which they came.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Generic, Literal, NamedTuple, TypeVar, cast

from pytest_llmfault._model.code import Definition, Frame, HandlerRun, Raised, SeenError, Site
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.markers import has_marker
from pytest_llmfault._model.messages import Defect, Reply, Request
from pytest_llmfault._model.services import SERVICE, Undeclared
from pytest_llmfault._model.snapshots import Reader, Snapshot
from pytest_llmfault._model.targets import TOOL, Dependency

T = TypeVar("T")

# ok: a healthy reply arrived. failed: the fault reached the client, or its own timeout fired.
# cancelled: the application let go first. pending: none of these yet.
Outcome = Literal["ok", "failed", "cancelled", "pending"]
Source = Literal["reply", "cassette", "mock", "synthetic", "off-cassette", "live"]


class RequestTimeouts(NamedTuple):
    connect: float | None = None
    read: float | None = None
    write: float | None = None
    pool: float | None = None


class CallerExit(NamedTuple):
    """How the caller of a call went away."""

    at: float
    order: int
    how: Literal["cancelled", "closed", "disconnected"]
    noticed: bool = True  # An ASGI application learns of a disconnect only if it listens.
    unread: frozenset[int] = frozenset()  # the attempts that nobody was reading when the call ended
    awaited: frozenset[int] = frozenset()  # the attempts that an unfinished task was waiting for
    survivors: frozenset[int] = frozenset()  # the asyncio tasks that outlived the call, as actors


@dataclass(frozen=True, slots=True, kw_only=True)
class BaseEvent(ABC):
    """One use of a dependency: a request to a model or a service, or a run of a tool."""

    number: int  # from 1. Requests are counted apart from tool runs.
    fault: Fault | None = None  # injected, or found in a recorded or mocked response
    started: float
    ended: float | None = None
    outcome: Outcome = "pending"
    call: int | None = None  # the number of the call that caused it
    # A service or a tool carried the work out, whatever a fault then did to the result.
    did_work: bool = False

    actor: int = field(default=0, repr=False)  # one number for each task or thread
    start_order: int = field(default=0, repr=False)
    end_order: int | None = field(default=None, repr=False)
    endless: bool = field(default=False, repr=False)  # nothing ended its wait, so we did

    @property
    @abstractmethod
    def dependency(self) -> Dependency:
        """The kind of dependency that was used."""

    @property
    @abstractmethod
    def target(self) -> str:
        """Which dependency was used, such as "openai/gpt-4o", "service/pay" or "tool/search"."""

    @property
    @abstractmethod
    def label(self) -> str:
        """What messages call this event, such as "#3" or "the tool search"."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Attempt(BaseEvent):
    """One HTTP request to a provider, or to a declared service."""

    request: Request
    status: int | None = None
    timeouts: RequestTimeouts = field(default=RequestTimeouts())
    sdk_retry: int = 0  # 0 for the request that the application made, then 1, 2, ...

    # Without `run`: one number for each call that the test made, or 0 if that cannot be told.
    invocation: int = 0
    key_digest: int = field(default=0, compare=False)
    site: Site | None = None
    # From the call to the SDK, through any task or thread that was started on the way.
    path: tuple[Frame, ...] = field(default=(), compare=False)
    # How many frames at the end of `path` were entered after the last fault.
    new_frames: int = field(default=0, compare=False)
    reader_path: tuple[Frame, ...] = field(default=(), compare=False)  # if its stream went wrong
    stamp: str = ""  # the prefix of the markers in its reply
    source: Source | None = None  # of the healthy reply, if one was used
    reply: Reply | None = None  # as the provider sent it
    intact: Reply | None = None  # before a fault cut or edited it
    defect: Defect | None = None  # for which the provider refused the request
    error_body: bytes = field(default=b"", repr=False)  # of a response with an error status
    timed_out: bool = False  # by the request's own timeout
    caller_left: bool = False  # it was cancelled after its call's caller had gone away
    had_enough: bool = False  # The client stopped reading, and was not waiting for more.
    closed: bool = True  # False while its response is held open
    via_server: bool = False  # it came through the server's socket
    # The user's own transport, if the fault was injected above it. Its retries cannot be seen.
    bypassed_transport: str | None = None

    @property
    def dependency(self) -> Dependency:
        return "service" if self.request.provider == SERVICE else "model"

    @property
    def target(self) -> str:
        return f"{self.provider}/{self.model}"

    @property
    def label(self) -> str:
        return f"#{self.number}"

    @property
    def provider(self) -> str:
        return self.request.provider

    @property
    def host(self) -> str:
        return self.request.host

    @property
    def model(self) -> str:
        return self.request.model

    @property
    def api(self) -> str:
        return self.request.api

    @property
    def stream(self) -> bool:
        return self.request.stream

    def is_quoted_in(self, text: str) -> bool:
        """Whether the text holds this attempt's reply, or a marker of it."""
        said = self.reply.text.strip() if self.reply else ""
        if has_marker(said):
            return self.stamp in text.lower()
        return bool(said) and said in text

    def __repr__(self) -> str:
        met = ", ".join(str(part) for part in (self.status, self.fault, self.outcome) if part)
        return f"<Attempt #{self.number} at {self.started:g} s, {self.target}: {met}>"


@dataclass(frozen=True, slots=True, kw_only=True)
class Call(Generic[T]):
    """One finished call of the application, with its result or its exception.

    `args`, `kwargs`, `value` and `error` are the application's own objects, and are for the test.
    Checks and reports read `inputs`, `snapshot` and `raised`, which outlive the process.
    """

    number: int  # from 1
    name: str
    inputs: Mapping[int | str, Snapshot] = field(default_factory=dict)  # by position or keyword
    started: float
    ended: float
    raised: Raised | None = None
    attempts: list[Attempt] = field(default_factory=list, repr=False)
    start_order: int = field(default=0, repr=False)
    end_order: int = field(default=0, repr=False)
    caller_exit: CallerExit | None = field(default=None, repr=False)
    # Of the function that was called, beneath any partial or decorator.
    definition: Definition | None = field(default=None, repr=False, compare=False)
    snapshot: Snapshot = field(default_factory=lambda: Snapshot(None))

    @property
    def args(self) -> tuple[Any, ...]:
        inputs = self.inputs.items()
        return tuple(given.original.get() for key, given in inputs if isinstance(key, int))

    @property
    def kwargs(self) -> dict[str, Any]:
        inputs = self.inputs.items()
        return {key: given.original.get() for key, given in inputs if isinstance(key, str)}

    @property
    def value(self) -> T | None:
        """What it returned. Of an iterator that raised, the items that came first."""
        return cast(T | None, self.snapshot.original.get())

    @property
    def error(self) -> BaseException | None:
        return self.raised.original.get() if self.raised else None

    @property
    def cancelled_at(self) -> float | None:
        """When the caller went away, by `llmfault.cancel`. None if it stayed."""
        return self.caller_exit.at if self.caller_exit else None

    @property
    def duration(self) -> float:
        return self.ended - self.started

    def result(self) -> T:
        """What the application returned. If it raised, that is raised again."""
        __tracebackhide__ = True
        if self.error is not None:
            raise self.error
        return cast(T, self.value)

    def __repr__(self) -> str:
        ending = f"raised {self.raised.name}" if self.raised else f"returned {self.snapshot.shown}"
        return (
            f"<Call {self.number} of {self.name}, {self.started:g} to {self.ended:g} s: {ending}>"
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolRun(BaseEvent):
    """One run of a tool that was given to `llmfault.tool`."""

    name: str
    inputs: Mapping[str, Snapshot] = field(repr=False)
    fingerprints: Mapping[str, str] = field(repr=False)  # of the inputs, equal for equal values
    snapshot: Snapshot = field(default_factory=lambda: Snapshot(None), repr=False, compare=False)
    raised: Raised | None = field(default=None, repr=False)
    error_fingerprint: str = field(default="", repr=False)  # equal for errors with equal contents
    # The faults of requests that can befall it too, because it is reached over a connection.
    transport_faults: tuple[Fault, ...] = field(default=(), repr=False)
    path: tuple[Frame, ...] = field(default=(), repr=False, compare=False)  # as an attempt's

    @property
    def dependency(self) -> Dependency:
        return "tool"

    @property
    def target(self) -> str:
        return f"{TOOL}/{self.name}"

    @property
    def label(self) -> str:
        return f"the tool {self.name}"

    # These three are the application's own objects, and are for the test, as a call's are.

    @property
    def arguments(self) -> dict[str, Any]:
        return {name: given.original.get() for name, given in self.inputs.items()}

    @property
    def value(self) -> Any:
        return self.snapshot.original.get()

    @property
    def error(self) -> BaseException | None:
        return self.raised.original.get() if self.raised else None


# An event of any kind. As a union it lets the type checker tell which kind a branch is left with.
Event = Attempt | ToolRun


@dataclass(frozen=True, slots=True, kw_only=True)
class LogLine:
    """A record from `logging` or structlog."""

    at: float
    logger: str
    level: int
    message: str
    fields: Mapping[str, Snapshot]
    call: int | None
    order: int


@dataclass(frozen=True, slots=True, kw_only=True)
class BlockedLoop:
    """A blocking sleep on an event loop, other than in sync code that the test gave to `run`."""

    at: float
    seconds: float
    call: int | None
    actor: int
    site: Site | None
    path: tuple[Frame, ...] = ()
    order: int


@dataclass(frozen=True, slots=True, kw_only=True)
class SdkError:
    """What an installed SDK raises for a fault, and what the user's classifiers make of that."""

    sdk: str
    fault: Fault
    stream: bool
    raised: Raised
    verdicts: Mapping[int, Snapshot | Raised]  # by the id of the classifier


class OutageSpan(NamedTuple):
    target: str | None  # None is every model.
    kind: str
    started: float
    ended: float  # Infinity if nothing has ended it.
    rate: float


@dataclass(frozen=True, slots=True)
class Halt:
    """The simulation stopped an application that would never have ended."""

    reason: Literal["runaway", "stuck"]
    order: int
    # The application's lines in each stuck thread or task.
    stacks: tuple[tuple[Site, ...], ...] = ()


@dataclass(frozen=True, kw_only=True)
class Record:
    """Everything up to `now`: all that checks and reports are given."""

    events: tuple[Event, ...] = ()  # every request and tool run, in the order of their start
    services: tuple[str, ...] = ()  # the names that were declared
    undeclared: tuple[Undeclared, ...] = ()  # the first request to each origin
    reached_hosts: tuple[str, ...] = ()  # beyond this machine, by real connections
    refused_hosts: tuple[str, ...] = ()  # other hosts and local servers that were not allowed
    unknown_hosts: tuple[str, ...] = ()  # names that could not be resolved
    programs: tuple[str, ...] = ()  # that a confined application started, or tried to
    given_keys: tuple[str, ...] = ()  # the unset variables for which an audit made up a key
    missed_keys: tuple[tuple[str, bool], ...] = ()  # the others, and whether the user's code looked
    # In the order of their start. Here the `attempts` of a call are only those on models.
    calls: tuple[Call[Any], ...] = ()
    logs: tuple[LogLine, ...] = ()
    handlers: tuple[HandlerRun, ...] = ()
    errors: tuple[SeenError, ...] = ()  # the latest, caught or not, if they were recorded
    # The files and lines that ran, if they were recorded: the application's, and those of a
    # library's functions that sent a request or met a failure.
    lines: frozenset[tuple[str, int]] = frozenset()
    blocked_loops: tuple[BlockedLoop, ...] = ()
    loads: tuple[tuple[int, int], ...] = ()  # the order at which each `load` began and ended
    outages: tuple[OutageSpan, ...] = ()
    sdk_errors: tuple[SdkError, ...] = ()  # gathered only for a spec that needs them
    halt: Halt | None = None
    failed_assertion: Raised | None = None  # raised outside any call, as by a factory
    control: "Record | None" = None  # the same calls with no fault
    now: float = 0
    providers: frozenset[str] = frozenset()  # the names that a target may use
    simulated: bool = True  # False: real time, in which every wait runs a little long

    @cached_property
    def all_attempts(self) -> tuple[Attempt, ...]:
        """The attempts on models and on services."""
        return tuple(event for event in self.events if isinstance(event, Attempt))

    @cached_property
    def attempts(self) -> tuple[Attempt, ...]:
        """The attempts on models. Their numbers have gaps where a service was asked in between."""
        return self.attempts_on("model")

    @cached_property
    def tool_runs(self) -> tuple[ToolRun, ...]:
        return tuple(event for event in self.events if isinstance(event, ToolRun))

    def attempts_on(self, dependency: Dependency) -> tuple[Attempt, ...]:
        return tuple(attempt for attempt in self.all_attempts if attempt.dependency == dependency)

    def events_of(self, call: Call[Any]) -> Sequence[Event]:
        return self._events_by_call.get(call.number, ())

    def attempts_of(self, call: Call[Any], dependency: Dependency | None = None) -> list[Attempt]:
        """The call's attempts on one kind of dependency, or on both models and services."""
        attempts = (event for event in self.events_of(call) if isinstance(event, Attempt))
        return [attempt for attempt in attempts if dependency in (None, attempt.dependency)]

    @cached_property
    def _events_by_call(self) -> Mapping[int | None, list[Event]]:
        by_call = defaultdict(list)
        for event in self.events:
            by_call[event.call].append(event)
        return by_call

    def derived(self, derive: Callable[..., T], *args: object) -> T:
        """`derive(self, *args)`, worked out once. Many runs are compared with one control."""
        # An argument may be the user's function, which need not have a hash.
        key = derive, *(arg if isinstance(arg, int) else id(arg) for arg in args)
        if key not in self._derived:
            # Holding the arguments keeps their ids from being reused.
            self._derived[key] = derive(self, *args), args
        return cast(T, self._derived[key][0])

    @cached_property
    def _derived(self) -> dict[Hashable, tuple[object, object]]:
        return {}

    def __getstate__(self) -> dict[str, object]:
        """What has been worked out from the fields stays in this process."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def release(self, readers: Collection[Reader]) -> None:
        """Lets go of the application's objects, once the `readers` have read each result."""
        for call in self.calls:
            call.snapshot.release(() if call.raised else readers)
        events: tuple[Call[Any] | ToolRun, ...] = (*self.calls, *self.tool_runs)
        for event in events:
            for snapshot in (event.snapshot, *event.inputs.values()):
                snapshot.release()
        for line in self.logs:
            for snapshot in line.fields.values():
                snapshot.release()
        for raised in filter(None, (self.failed_assertion, *(event.raised for event in events))):
            raised.release()
        if self.control:
            self.control.release(readers)
