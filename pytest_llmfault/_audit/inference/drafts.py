"""Holds each inferred spec against all the evidence, and loosens or drops those that fail."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import fault_met
from pytest_llmfault._analysis.wording import abridged
from pytest_llmfault._audit.prober import Prober
from pytest_llmfault._model.catalogue import is_selected, plain_faults
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.profiles import AppProfile
from pytest_llmfault._specs import Spec, all_rules
from pytest_llmfault._specs.rules import explanations

# This is a weaker spec that may hold, with a note on why it was needed. None means there is none.
WeakerSpec = tuple[Spec, str] | None

_MOST_NAMED = 6


@dataclass(frozen=True)
class Draft:
    spec: Spec
    loosen: Callable[[Any, Sequence[Finding]], WeakerSpec]
    remark: str = ""  # This tells what was seen that the spec cannot express.


def confirm(
    prober: Prober, drafts: Sequence[Draft], profiles: Sequence[AppProfile]
) -> tuple[list[Draft], list[str]]:
    """Returns the drafts that hold, and the rules by which the findings still fail their test.

    Specs that excuse others must come first.
    """
    kept, index = list(drafts), 0
    loosenings: list[str] = []  # These notes on the current draft are shown only if it is kept.
    for draft in kept:
        _play_scenarios(prober, draft.spec, profiles)
    while index < len(kept):
        draft = kept[index]
        seen = [
            item
            for analysis in prober.evidence()
            for item in _judge(draft.spec, [each.spec for each in kept], analysis)
        ]
        broken_rules = prober.explorer.trials.bugs_by_rule()
        errors = [b for b in seen if isinstance(b, Finding) and b.level == "error"]
        # A bug that a default rule has found is the application's, so the spec stays.
        findings = [b for b in errors if not explanations(b, "inference", broken_rules)]
        if seen and not findings:
            prober.notes += loosenings
            index, loosenings = index + 1, []
        elif looser := findings and draft.loosen(draft.spec, findings):
            kept[index] = replace(draft, spec=looser[0])
            loosenings.append(looser[1])
            _play_scenarios(prober, looser[0], profiles)
        else:
            prober.notes.append(_why_left_out(kept.pop(index).spec, findings))
            loosenings = []
    explorer = prober.explorer
    policy = replace(explorer.policy, specs=tuple(draft.spec for draft in kept))
    shown = (trial.observation.record for trial in explorer.failing_examples().values())
    failures = (
        f for record in shown for f in policy.ignoring(explorer.ignored).judge(record).failures
    )
    return kept, sorted({failure.rule for failure in failures})


def _play_scenarios(prober: Prober, spec: Spec, profiles: Sequence[AppProfile]) -> None:
    """Plays the scenarios that `verify` would. The others have tried recovery from such faults."""
    for profile in profiles:
        for seed, scenario in enumerate(spec.scenarios(profile)):
            prober.trial(replace(scenario, seed=seed), epilogue=False)


def _judge(spec: Spec, policy: Sequence[Spec], analysis: Analysis) -> Iterable[Finding | str]:
    return spec.judge(
        analysis, lambda omission: any(each.excuses(omission, analysis) for each in policy)
    )


def _why_left_out(spec: Spec, findings: Sequence[Finding]) -> str:
    if not findings:
        return f"{spec!r} is left out, since no scenario put it to the test."
    rule = all_rules()[findings[0].rule]
    causes = causes_of([finding for finding in findings if finding.rule == rule.id])
    after = f", after {causes}" if causes else ""
    return f"{spec!r} is left out, since it would fail with {rule.id}{after}. {rule.message}"


def _last_faults(findings: Iterable[Finding]) -> list[Fault]:
    met = ([*filter(None, map(fault_met, finding.attempts))] for finding in findings)
    return [faults[-1] for faults in met if faults]


def causing_kinds(findings: Iterable[Finding]) -> list[str]:
    """Returns the kinds of fault that led to the findings."""
    return list(dict.fromkeys(fault.kind for fault in _last_faults(findings)))


def causes_of(findings: Sequence[Finding]) -> str:
    """Names the kinds of fault that led to the findings, for use in a sentence."""
    plain = {fault.kind for fault in _last_faults(findings) if fault.retry_after is None}
    return join_names(
        [kind if kind in plain else f"{kind} with Retry-After" for kind in causing_kinds(findings)]
    )


def without(on: str | Iterable[str] | None, kinds: Sequence[str]) -> tuple[str, ...] | None:
    """Removes `kinds` from a spec's `on=`. Returns None if that removes nothing or everything."""
    chosen = ("expected",) if on is None else tuple(on)
    every = [fault.kind for fault in plain_faults() if is_selected(fault, chosen)]
    left = tuple(kind for kind in every if kind not in kinds)
    # A list of kinds never includes `http`, which needs a status, so it removes that one too.
    is_fewer = len(left) < len(every) or ("http" in kinds and "expected" in chosen)
    return left if left and is_fewer else None


def join_names(names: Sequence[str]) -> str:
    shown = abridged(["http(520)" if name == "http" else name for name in names], _MOST_NAMED)
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
