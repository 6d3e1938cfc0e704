"""What happened in a run. Times are seconds on the harness's clock.

Many events share one simulated instant, so `start_order` and `end_order` number every start and
end in the order in which they came.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeVar, cast

from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.messages import Reply, Request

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


class Site(NamedTuple):
    """A line of the application."""

    file: str
    line: int
    function: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Attempt:
    """One HTTP request to a provider."""

    number: int  # from 1
    request: Request
    fault: Fault | None = None  # injected, or found in a recorded or mocked response
    status: int | None = None
    started: float
    ended: float | None = None
    outcome: Outcome = "pending"
    timeouts: RequestTimeouts = field(default=RequestTimeouts())
    sdk_retry: int = 0  # 0 for the request that the application made, then 1, 2, ...
    call: int | None = None  # the number of the call that caused it

    actor: int = 0  # one number for each task or thread
    # Without `run`: one number for each call that the test made, or 0 if that cannot be told.
    invocation: int = 0
    key_digest: int = field(default=0, compare=False)
    site: Site | None = None
    start_order: int = 0
    end_order: int | None = None
    stamp: str = ""  # what its markers begin with
    source: Source | None = None  # of the healthy reply, if one was used
    reply: Reply | None = None  # as the provider sent it
    intact: Reply | None = None  # before a fault cut or edited it
    timed_out: bool = False  # by the request's own timeout
    endless: bool = False  # nothing ended its wait, so we did
    closed: bool = True  # False while its response is held open
    served: bool = False  # it came through the server's socket
    # A transport of the user's that the fault was answered above: its retries cannot be seen.
    bypassed_transport: str | None = None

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

    def __repr__(self) -> str:
        met = ", ".join(str(part) for part in (self.status, self.fault, self.outcome) if part)
        return (
            f"<Attempt #{self.number} at {self.started:g} s, {self.provider}/{self.model}: {met}>"
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Call(Generic[T]):
    """One finished call of the application, with its result or its exception."""

    number: int  # from 1
    name: str
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    started: float
    ended: float
    error: BaseException | None = None
    value: T | None = None  # of an iterator that raised, the items that came first
    attempts: list[Attempt] = field(default_factory=list, repr=False)
    start_order: int = field(default=0, repr=False)
    end_order: int = field(default=0, repr=False)

    @property
    def duration(self) -> float:
        return self.ended - self.started

    def result(self) -> T:
        """What the application returned. If it raised, that is raised again."""
        __tracebackhide__ = True
        if self.error is not None:
            raise self.error
        return cast(T, self.value)


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolRun:
    """One run of a tool that was given to `llmfault.tool`."""

    number: int  # from 1
    name: str
    arguments: Mapping[str, Any]
    fault: Fault | None = None
    started: float
    ended: float | None = None
    outcome: Outcome = "pending"
    value: Any = None
    error: BaseException | None = None
    did_work: bool = False  # the tool's own code ran to its end, whatever a fault did next
    call: int | None = None

    actor: int = field(default=0, repr=False)
    start_order: int = field(default=0, repr=False)
    end_order: int | None = field(default=None, repr=False)
    endless: bool = field(default=False, repr=False)  # nothing ended its hang, so we did


@dataclass(frozen=True, slots=True, kw_only=True)
class LogLine:
    """A record from `logging` or structlog."""

    at: float
    logger: str
    level: int
    message: str
    fields: Mapping[str, object]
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
    order: int


@dataclass(frozen=True, slots=True, kw_only=True)
class SdkError:
    """What an installed SDK raises for a fault."""

    sdk: str
    fault: Fault
    stream: bool
    exception: Exception


@dataclass(frozen=True, slots=True, kw_only=True)
class Record:
    """Everything up to `now`: all that checks and reports are given."""

    attempts: tuple[Attempt, ...] = ()  # attempts[n - 1] has number n
    calls: tuple[Call[Any], ...] = ()  # in the order of their start
    tool_runs: tuple[ToolRun, ...] = ()
    logs: tuple[LogLine, ...] = ()
    blocked_loops: tuple[BlockedLoop, ...] = ()
    loads: tuple[tuple[int, int], ...] = ()  # the order at which each `load` began and ended
    sdk_errors: tuple[SdkError, ...] = ()  # gathered only for a spec that needs them
    now: float = 0
    providers: frozenset[str] = frozenset()  # the names that a target may use
    simulated: bool = True  # False: real time, in which every wait runs a little long
