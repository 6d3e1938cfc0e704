"""The base class of specs, and the helpers with which they check and print their arguments."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import MISSING, dataclass, fields
from typing import Any, ClassVar, Literal

from pytest_llmfault import faults
from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import Moment
from pytest_llmfault._model.catalogue import selectors
from pytest_llmfault._model.events import Attempt, Call, Record
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.profiles import AppProfile, Endpoint
from pytest_llmfault._model.scenarios import Inject, Outage, Scenario, Wait
from pytest_llmfault._model.snapshots import Reader
from pytest_llmfault._model.targets import Target
from pytest_llmfault._specs.rules import Rule

# The fault with which scenarios take a model down.
DOWN = faults.unavailable()
# Replies that take a moment let calls overlap. A control has this latency too.
SLOW = Outage(faults.latency(0.1))
# The pause of an epilogue. If the application has not recovered by then, it is given longer.
PAUSE = Wait(90)
# In this time a background worker gets to the requests that a call has left it.
SETTLE = Wait(20)
# The longest Retry-After, in seconds, that the SDKs and most applications are willing to wait.
LONGEST_WAIT = 60


def inject_after(done: int, endpoint: Endpoint, *script: Fault) -> Inject:
    """The script, once so many requests to the endpoint have gone well."""
    healthy = [faults.ok(times=done)] if done else []
    return endpoint.inject(*healthy, *script)


@dataclass(frozen=True, slots=True)
class Omission:
    """A request that one spec demands and the application did not send in time."""

    # The application gave up on `target` (retry), retried late (wait) or never tried it (target).
    kind: Literal["retry", "wait", "target"]
    target: Target
    call: Call[Any] | None
    after: Attempt | None  # the failure that called for the request
    since: Moment  # the application decided between these two moments
    until: Moment
    due: float  # the latest time at which the missing request would have been sent


# What a spec may excuse: an omission that another spec found, or a finding of a default rule.
Complaint = Omission | Finding
Excused = Callable[[Complaint], bool]
# A finding, or the name of a clause that the history put to the test.
Evidence = Iterator[Finding | str]


class Spec(ABC):
    """A policy that a history can be judged by. Subclasses are frozen dataclasses."""

    rules: ClassVar[tuple[Rule, ...]]
    needs_sdk_errors: ClassVar[bool] = False
    takes_services: ClassVar[bool] = False
    _positional: ClassVar[str] = ""  # the field that `repr` writes without its name

    @abstractmethod
    def judge(self, analysis: Analysis, excused: Excused) -> Evidence:
        """Yields each finding and each clause exercised. If neither, the spec was not exercised."""

    @abstractmethod
    def how_to_exercise(self) -> str:
        """What to inject so that there is something to judge."""

    def advice(self, record: Record) -> str:
        """`how_to_exercise`, unless the spec names a service that the test has not declared."""
        undeclared = (target.why_undeclared(record.services) for target in self.named_targets())
        return next(filter(None, undeclared), None) or self.how_to_exercise()

    def scenarios(self, profile: AppProfile) -> Iterable[Scenario]:
        """What `verify` plays for this spec, besides the scenarios of the default rules."""
        return ()

    @property
    def readers(self) -> tuple[Reader, ...]:
        """The user's functions that it applies to results. An explorer runs them beforehand."""
        return ()

    def is_blind_to(self, records: Collection[Record]) -> bool:
        """Whether something that this spec must judge went unwatched in all of `verify`'s runs."""
        return False

    @property
    def _target(self) -> Target:
        """What the spec's `target=` names. A spec without one applies to every model."""
        return Target.parse(getattr(self, "target", None))

    def named_targets(self) -> Collection[Target]:
        return (self._target,)

    def check_providers(self, known: Collection[str]) -> None:
        for target in self.named_targets():
            target.check_provider(known)
            if target.is_service and not self.takes_services:
                raise ValueError(
                    f"{self!r} judges models, and cannot take {str(target)!r}. Retry, Timeouts, "
                    "Breaker and Once take a service."
                )

    def excuses(self, complaint: Complaint, analysis: Analysis) -> bool:
        """Whether this spec allows what is complained of, or judges it by a rule of its own."""
        return False

    def __repr__(self) -> str:
        return as_source(self, self._positional)


def as_source(value: Any, positional: str = "") -> str:
    """The call that builds a dataclass of `specs`, without the arguments that are defaults."""
    arguments: list[str] = []
    for field in fields(value):
        given = getattr(value, field.name)
        if field.name == positional:
            arguments += map(_source, given if isinstance(given, tuple) else [given])
        elif field.default is MISSING or given != field.default:
            arguments.append(f"{field.name}={_source(given)}")
    return f"specs.{type(value).__name__}({', '.join(arguments)})"


def _source(value: object) -> str:
    if not callable(value):
        return repr(value)
    name = getattr(value, "__name__", "")
    return name if name.isidentifier() else "..."  # a lambda has no name to paste


def set_fields(spec: object, **values: object) -> None:
    """Stores checked arguments while a frozen spec is being built."""
    vars(spec).update(values)


def check_given(check: Callable[[str, object], None], **values: object) -> None:
    """Checks the optional arguments that are not None."""
    for name, value in values.items():
        if value is not None:
            check(name, value)


def required_target(text: str) -> Target:
    if text is None:
        raise TypeError("target=None must be a string such as 'openai/gpt-4o'.")
    return Target.parse(text)


def set_triggers(spec: Spec, on: str | Iterable[str] | None) -> None:
    set_fields(spec, on=None if on is None else selectors(on))
