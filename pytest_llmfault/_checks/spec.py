"""What every spec is. A new one is a subclass in a module of its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import MISSING, dataclass, fields
from enum import Enum
from typing import Any, ClassVar, Literal

from pytest_llmfault._checks.analysis import Analysis
from pytest_llmfault._checks.analysis.attempts import Moment, fault_met
from pytest_llmfault._checks.rules import Breach, Rule
from pytest_llmfault._model.catalogue import is_selected, selectors
from pytest_llmfault._model.events import Attempt, Call, Record
from pytest_llmfault._model.scenarios import Scenario, Terrain
from pytest_llmfault._model.targets import Target


@dataclass(frozen=True, slots=True, kw_only=True)
class Lapse:
    """Something that one spec demands and the application left undone. Another may excuse it."""

    # retry: it gave up on `target`. wait: it retried late. target: it did not try `target`.
    kind: Literal["retry", "wait", "target"]
    target: Target
    call: Call[Any] | None
    after: Attempt | None  # the failure that called for it
    since: Moment  # the application decided between these two moments
    until: Moment
    due: float  # the latest time at which the missing request would have been sent


Excused = Callable[[Lapse], bool]
# A breach, or the name of a clause that the history put to the test.
Evidence = Iterator[Breach | str]


class Spec(ABC):
    """A policy that a history can be judged by. Subclasses are frozen dataclasses."""

    rules: ClassVar[tuple[Rule, ...]]
    needs_sdk_errors: ClassVar[bool] = False

    @abstractmethod
    def judge(self, analysis: Analysis, excused: Excused) -> Evidence:
        """Yields each breach and each clause exercised. If neither, the spec was not exercised."""

    @abstractmethod
    def how_to_exercise(self) -> str:
        """What to inject so that there is something to judge."""

    def scenarios(self, terrain: Terrain) -> Iterable[Scenario]:
        """What `verify` plays for this spec, besides the scenarios of the default rules."""
        return ()

    def is_blind_to(self, records: Collection[Record]) -> bool:
        """Whether, in all of `verify`'s runs, something that it must judge went on unseen."""
        return False

    def named_targets(self) -> Collection[Target]:
        return ()

    def check_providers(self, known: Collection[str]) -> None:
        for target in self.named_targets():
            target.check_provider(known)

    def overrides(self, breach: Breach, analysis: Analysis) -> bool:
        """Whether this breach of a default rule is this spec's to judge instead."""
        return False

    def excuses(self, lapse: Lapse, analysis: Analysis) -> bool:
        """Whether keeping this spec is a good reason for what another finds missing."""
        return False

    def __repr__(self) -> str:
        return as_source(self)


def as_source(value: Any, *positional: object, without: Collection[str] = ()) -> str:
    """The call that builds a dataclass of `specs`, less its defaults and the fields `without`."""
    arguments = [_source(argument) for argument in positional]
    for field in fields(value):
        given = getattr(value, field.name)
        if field.name not in without and (field.default is MISSING or given != field.default):
            arguments.append(f"{field.name}={_source(given)}")
    return f"specs.{type(value).__name__}({', '.join(arguments)})"


def _source(value: object) -> str:
    if not callable(value):
        return repr(value)
    name = getattr(value, "__name__", "")
    return name if name.isidentifier() else "..."  # a lambda has no name to paste


def set_field(spec: object, name: str, value: object) -> None:
    """Stores a checked argument while a frozen spec is being built."""
    object.__setattr__(spec, name, value)


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name}={value!r} must be True or False.")


def check_function(name: str, value: object, purpose: str) -> None:
    if not callable(value):
        raise TypeError(f"{name}={value!r} must be a function {purpose}.")


def required_target(text: str) -> Target:
    if text is None:
        raise TypeError("target=None must be a string such as 'openai/gpt-4o'.")
    return Target.parse(text)


def set_triggers(spec: Spec, on: str | Iterable[str] | None) -> None:
    set_field(spec, "on", None if on is None else selectors(on))


def triggers(on: Iterable[str] | None, attempt: Attempt) -> bool:
    """Whether `attempt` met a fault that a spec with this `on=` must act on."""
    fault = fault_met(attempt)
    return fault is not None and is_selected(fault, ("expected",) if on is None else tuple(on))


def label_of(value: object, known: Collection[str]) -> str:
    """The name that an application's string or enum stands for."""
    names = [value.value, value.name] if isinstance(value, Enum) else [value]
    labels = [str(name).lower() for name in names]
    return next((label for label in labels if label in known), str(names[-1]))
