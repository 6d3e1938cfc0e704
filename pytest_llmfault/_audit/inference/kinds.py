"""Names the kinds of fault that a spec does not hold for, and takes them out of its `on=`."""

from collections.abc import Iterable, Sequence

from pytest_llmfault._analysis.attempts import fault_met
from pytest_llmfault._analysis.wording import abridged
from pytest_llmfault._model.catalogue import is_selected, plain_faults
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.findings import Finding

_MOST_NAMED = 6


def causes_of(findings: Iterable[Finding]) -> list[Fault]:
    """Returns the last fault that each finding met."""
    met = ([*filter(None, map(fault_met, finding.attempts))] for finding in findings)
    return [faults[-1] for faults in met if faults]


def name_kinds(faults: Sequence[Fault]) -> str:
    """Names the kinds of these faults, for use in a sentence."""
    plain = {fault.kind for fault in faults if fault.retry_after is None}
    kinds = dict.fromkeys(fault.kind for fault in faults)
    return join_names([kind if kind in plain else f"{kind} with Retry-After" for kind in kinds])


def without(on: str | Iterable[str] | None, faults: Sequence[Fault]) -> tuple[str, ...] | None:
    """Removes the faults' kinds from an `on=`. None means that removes nothing, or everything."""
    kinds = {fault.kind for fault in faults}
    chosen = ("expected",) if on is None else tuple(on)
    every = [fault.kind for fault in plain_faults() if is_selected(fault, chosen)]
    left = tuple(kind for kind in every if kind not in kinds)
    # A list of kinds never includes `http`, which needs a status, so it removes that one too.
    is_fewer = len(left) < len(every) or ("http" in kinds and "expected" in chosen)
    return left if left and is_fewer else None


def join_names(names: Sequence[str]) -> str:
    shown = abridged(["http(520)" if name == "http" else name for name in names], _MOST_NAMED)
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
