"""Holds each inferred spec against all the evidence, and takes back what does not hold."""

import copy
from collections.abc import Iterator, Sequence

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._audit.inference.kinds import causes_of, name_kinds, without
from pytest_llmfault._audit.inference.prober import Prober
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.profiles import AppProfile
from pytest_llmfault._specs import Fallback, Retry, Spec, all_rules, fallback, retry, timeouts
from pytest_llmfault._specs.degradation import rules as degradation
from pytest_llmfault._specs.rules import explanations
from pytest_llmfault._specs.spec import Complaint, Evidence, set_fields

# For a broken rule: the argument that demands it, and the value with which it demands nothing.
_DEMANDED_BY: dict[str, tuple[str, object]] = {
    retry.WAIT_TOO_SHORT.id: ("waits", ()),
    retry.WAIT_TOO_LONG.id: ("waits", ()),
    retry.PAST_DEADLINE.id: ("deadline", None),
    timeouts.CONNECT.id: ("connect", None),
    timeouts.READ.id: ("read", None),
    timeouts.TOTAL.id: ("total", None),
    fallback.OUT_OF_ORDER.id: ("ordered", False),
    fallback.AFTER_SUCCESS.id: ("ordered", False),
    fallback.SKIPPED.id: ("ordered", False),
    fallback.AFTER_PERMANENT.id: ("permanent", "either"),
    degradation.WRONG_TIER.id: ("tier", None),
    degradation.UNDECLARED_TIER.id: ("tier", None),
}
_DEMANDED_BY_ON = {retry.MISSING.id, retry.TOO_FEW.id, fallback.MISSING.id}


def confirm(prober: Prober, specs: Sequence[Spec], profiles: Sequence[AppProfile]) -> list[Spec]:
    """Returns as much of the specs as holds. Those that excuse others must come first."""
    for profile in profiles:
        for spec in specs:
            prober.play_scenarios_of(spec, profile)
    kept: list[Spec] = []
    for index, spec in enumerate(specs):
        if holding := _part_that_holds(prober, spec, [*kept, *specs[index + 1 :]]):
            kept.append(holding)
    return kept


def _part_that_holds(prober: Prober, inferred: Spec, others: Sequence[Spec]) -> Spec | None:
    spec = inferred
    notes: list[str] = []  # These are shown only if the spec is kept.
    reason = "no scenario put it to the test"
    while seen := [item for each in prober.evidence() for item in _judge(spec, others, each)]:
        broken_rules = prober.broken_rules()
        errors = [each for each in seen if isinstance(each, Finding) and each.level == "error"]
        # A bug that a default rule has found is the application's, so the spec stays.
        errors = [each for each in errors if not explanations(each, "inference", broken_rules)]
        if not errors:
            prober.notes += notes
            return spec
        # What a spec demands of every fault is taken back before any fault is let off.
        rule = min((each.rule for each in errors), key=lambda rule: rule not in _DEMANDED_BY)
        findings = [each for each in errors if each.rule == rule]
        causes = name_kinds(causes_of(findings))
        reason = f"it would fail with {rule}{f' after {causes}' if causes else ''}"
        changes = (each for each in _changes(spec, findings) if getattr(spec, each[0]) != each[1])
        if (change := next(changes, None)) is None:
            reason += f". {all_rules()[rule].message.removesuffix('.')}"
            break
        argument, value = change
        spec = copy.copy(spec)
        set_fields(spec, **{argument: value})
        target = getattr(spec, "target", None)
        name = type(spec).__name__ + (f" on {target}" if target else "")
        notes.append(f"{name} demands less in {argument}=, since otherwise {reason}.")
    prober.notes.append(f"{inferred!r} is left out, since {reason}.")
    return None


def _judge(spec: Spec, others: Sequence[Spec], analysis: Analysis) -> Evidence:
    def excused(complaint: Complaint) -> bool:
        return any(each.excuses(complaint, analysis) for each in (spec, *others))

    return spec.judge(analysis, excused)


def _changes(spec: Spec, findings: Sequence[Finding]) -> Iterator[tuple[str, object]]:
    """Yields each argument and value that may excuse these findings, which break one rule."""
    rule, causes = findings[0].rule, causes_of(findings)
    if rule in _DEMANDED_BY:
        yield _DEMANDED_BY[rule]
    if rule not in _DEMANDED_BY_ON or not isinstance(spec, Retry | Fallback):
        return
    if isinstance(spec, Fallback) and any(fault.severity == "permanent" for fault in causes):
        yield "permanent", "either"
    if on := without(spec.on, causes):
        yield "on", on
    elif isinstance(spec, Fallback) and spec.on is None:
        # Any `on=` excuses requests that must change, as after an overflow, from falling back.
        yield "on", ("expected",)
