"""The registry of fault kinds, which `pytest_llmfault.faults` fills as it defines them."""

from collections.abc import Callable, Iterable
from typing import TypeVar, get_args

from pytest_llmfault._model.faults import Fault, ResendAdvice, Severity, Trait, has_trait
from pytest_llmfault._model.validation import check_choice, explains_misuse

__tracebackhide__ = True

F = TypeVar("F", bound=Callable[..., Fault])

# In the order of definition, which is from mild to harsh: the order that shrinking follows.
KINDS: dict[str, Callable[..., Fault]] = {}
# The kinds that make no sense without an argument.
_NEED_ARGUMENTS = {"latency", "http", "tool_result"}


def register(constructor: F) -> F:
    KINDS[constructor.__name__] = checked = explains_misuse(constructor)
    return checked


def plain_faults() -> list[Fault]:
    """One fault of every kind that can hit a model's request and needs no argument."""
    made = [make() for kind, make in KINDS.items() if kind not in _NEED_ARGUMENTS]
    return [fault for fault in made if fault.hits_requests and not has_trait(fault, "does_work")]


def traits_of(kind: str) -> tuple[Trait, ...]:
    """A kind's traits. Empty for a kind that needs an argument, and for an unknown name."""
    return KINDS[kind]().traits if kind in KINDS and kind not in _NEED_ARGUMENTS else ()


def as_fault(entry: object) -> Fault:
    """Converts what a user gave, a fault or a kind's name, to a fault."""
    if isinstance(entry, Fault):
        return entry
    if isinstance(entry, str):
        check_choice("fault", entry, KINDS)
        if entry in _NEED_ARGUMENTS:
            raise ValueError(f"The fault {entry!r} needs an argument: write faults.{entry}(...).")
        return KINDS[entry]()
    if hasattr(entry, "do_draw"):
        raise TypeError("A strategy goes in the llm_faults marker, or in @given, not here.")
    if entry in KINDS.values():
        raise TypeError(f"Call the fault: write faults.{getattr(entry, '__name__', '')}().")
    raise TypeError(f"Expected a fault, such as faults.rate_limit(), or its name: got {entry!r}.")


def selectors(names: str | Iterable[str]) -> tuple[str, ...]:
    """Checks the value of a `kinds=` or `on=`: kinds, severities and `resend` values."""
    chosen = (names,) if isinstance(names, str) else tuple(names)
    for name in chosen:
        check_choice("fault kind", name, [*KINDS, *get_args(Severity), *get_args(ResendAdvice)])
    return chosen


def is_selected(fault: Fault, chosen: tuple[str, ...]) -> bool:
    return fault.kind in chosen or fault.severity in chosen or fault.resend in chosen
