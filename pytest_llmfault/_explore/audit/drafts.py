"""Holds each inferred spec against all the evidence, and loosens or drops those that fail."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pytest_llmfault._checks import Analysis, Spec, all_rules
from pytest_llmfault._checks.analysis.attempts import fault_met
from pytest_llmfault._checks.rules import Breach
from pytest_llmfault._explore.audit.bench import Bench
from pytest_llmfault._model.catalogue import is_selected, plain_faults
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.scenarios import Terrain

# A weaker spec that the breaches may not break, and what that says of the application.
Looser = tuple[Spec, str] | None

# Rules of a spec that say again what a default rule has found. The bug is the application's, so
# the spec stays, and its test fails until that is mended.
_RESTATED = {
    "retry-permanent-fault": "permanent-retried",
    "degradation-cached-other-prompt": "wrong-answer",
    "degradation-cached-bad-reply": "bad-reply-accepted",
    "degradation-wrong-tier": "bad-reply-accepted",
}
_MOST_NAMED = 6


@dataclass(frozen=True)
class Draft:
    spec: Spec
    loosen: Callable[[Any, Sequence[Breach]], Looser]
    remark: str = ""  # what was seen, and the spec cannot say


def confirm(
    bench: Bench, drafts: Sequence[Draft], terrains: Sequence[Terrain]
) -> tuple[list[Draft], bool]:
    """The drafts that hold, and whether a finding will still fail them.

    Specs that excuse others must come first.
    """
    kept, index, is_doomed = list(drafts), 0, False
    loosenings: list[str] = []  # of the draft at `index`, which matter only if it is kept
    for draft in kept:
        _challenge(bench, draft.spec, terrains)
    while index < len(kept):
        draft = kept[index]
        seen = [
            item
            for analysis in bench.evidence()
            for item in _judge(draft.spec, [each.spec for each in kept], analysis)
        ]
        errors = [b for b in seen if isinstance(b, Breach) and b.level == "error"]
        breaches = [b for b in errors if not bench.has_found(_RESTATED.get(b.rule, ""))]
        if seen and not breaches:
            is_doomed |= bool(errors)
            bench.notes += loosenings
            index, loosenings = index + 1, []
        elif looser := breaches and draft.loosen(draft.spec, breaches):
            kept[index] = replace(draft, spec=looser[0])
            loosenings.append(looser[1])
            _challenge(bench, looser[0], terrains)
        else:
            bench.notes.append(_why_left_out(kept.pop(index).spec, breaches))
            loosenings = []
    return kept, is_doomed or bool(bench.session.failures())


def _challenge(bench: Bench, spec: Spec, terrains: Sequence[Terrain]) -> None:
    """Plays what `verify` will, unless an error is known to fail its test in any case."""
    if not bench.session.failures():
        for terrain in terrains:
            for seed, scenario in enumerate(spec.scenarios(terrain)):
                bench.trial(replace(scenario, seed=seed))


def _judge(spec: Spec, policy: Sequence[Spec], analysis: Analysis) -> Iterable[Breach | str]:
    return spec.judge(analysis, lambda lapse: any(each.excuses(lapse, analysis) for each in policy))


def _why_left_out(spec: Spec, breaches: Sequence[Breach]) -> str:
    if not breaches:
        return f"{spec!r} is left out: no scenario put it to the test."
    rule = all_rules()[breaches[0].rule]
    causes = blame([breach for breach in breaches if breach.rule == rule.id])
    after = f", after {causes}" if causes else ""
    return f"{spec!r} is left out, since it would fail with {rule.id}{after}. {rule.message}"


def _last_faults(breaches: Iterable[Breach]) -> list[Fault]:
    met = ([*filter(None, map(fault_met, breach.attempts))] for breach in breaches)
    return [faults[-1] for faults in met if faults]


def culprits(breaches: Iterable[Breach]) -> list[str]:
    """The kinds of fault that led to the breaches."""
    return list(dict.fromkeys(fault.kind for fault in _last_faults(breaches)))


def blame(breaches: Sequence[Breach]) -> str:
    """`culprits` in words."""
    plain = {fault.kind for fault in _last_faults(breaches) if fault.retry_after is None}
    return listed([kind + " with Retry-After" * (kind not in plain) for kind in culprits(breaches)])


def without(on: str | Iterable[str] | None, kinds: Sequence[str]) -> tuple[str, ...] | None:
    """An `on=` less `kinds`. None if that would leave all of it, or nothing."""
    chosen = ("expected",) if on is None else tuple(on)
    every = [fault.kind for fault in plain_faults() if is_selected(fault, chosen)]
    left = tuple(kind for kind in every if kind not in kinds)
    # Naming the others leaves out `http`, which has no plain form.
    is_fewer = len(left) < len(every) or ("http" in kinds and "expected" in chosen)
    return left if left and is_fewer else None


def listed(names: Sequence[str]) -> str:
    shown = ["http(520)" if name == "http" else name for name in names]
    if len(shown) > _MOST_NAMED:
        shown[_MOST_NAMED - 1 :] = [f"{len(shown) - _MOST_NAMED + 1} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
