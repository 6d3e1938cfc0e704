"""Judges a history by the default rules and some specs."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from pytest_llmfault._checks import defaults
from pytest_llmfault._checks.analysis import Analysis
from pytest_llmfault._checks.rules import Breach, Rule
from pytest_llmfault._checks.spec import Lapse, Spec, check_function
from pytest_llmfault._model.errors import Finding
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.validation import check_choice, unknown


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]  # errors first
    failures: list[Finding]  # those that fail the test
    unexercised: dict[Spec, str]  # with what to inject
    clauses: dict[Spec, frozenset[str]]  # those that the history put to the test


def all_rules() -> dict[str, Rule]:
    of_specs = (rule for kind in Spec.__subclasses__() for rule in kind.rules)
    return {rule.id: rule for rule in (*defaults.RULES, *of_specs)}


def check_rule_ids(ids: str | Iterable[str]) -> frozenset[str]:
    chosen = (ids,) if isinstance(ids, str) else tuple(ids)
    for rule_id in chosen:
        check_choice("rule id", rule_id, all_rules())
    return frozenset(chosen)


def check_specs(specs: Iterable[object]) -> list[Spec]:
    checked: list[Spec] = []
    for spec in specs:
        if isinstance(spec, type) and issubclass(spec, Spec):
            raise TypeError(f"Call the spec: write specs.{spec.__name__}(...).")
        if not isinstance(spec, Spec):
            names = [f"specs.{kind.__name__}" for kind in Spec.__subclasses__()]
            hint = unknown("spec", spec, names) if isinstance(spec, str) else ""
            example = "specs.Retry(max_attempts=3, backoff=specs.Backoff(initial=1))"
            raise TypeError(hint or f"Expected a spec, such as {example}: got {spec!r}.")
        if spec not in checked:
            checked.append(spec)
    return checked


def judge(
    record: Record,
    specs: Iterable[Spec],
    *,
    answer: Callable[[Any], object] | None = None,
    strict: bool = False,
    ignore: str | Iterable[str] = (),
) -> Verdict:
    ignored, specs = check_rule_ids(ignore), check_specs(specs)
    if answer is not None:
        check_function("answer", answer, "from a call's result to its text")
    for spec in specs:
        spec.check_providers(record.providers)
    analysis = Analysis(record, answer)

    def excused(lapse: Lapse) -> bool:
        return any(spec.excuses(lapse, analysis) for spec in specs)

    breaches: list[Breach] = []
    clauses: dict[Spec, frozenset[str]] = {}
    unexercised: dict[Spec, str] = {}
    for spec in specs:
        evidence = list(spec.judge(analysis, excused))
        breaches += (item for item in evidence if isinstance(item, Breach))
        clauses[spec] = frozenset(item for item in evidence if isinstance(item, str))
        if not evidence:
            unexercised[spec] = spec.how_to_exercise()
    breaches += (
        breach
        for breach in defaults.check(analysis)
        if not any(spec.overrides(breach, analysis) for spec in specs)
    )
    findings = _causes([breach for breach in breaches if breach.rule not in ignored])
    findings.sort(key=lambda finding: finding.level != "error")
    failures = [finding for finding in findings if strict or finding.level == "error"]
    return Verdict(findings, failures, unexercised, clauses)


def _causes(breaches: list[Breach]) -> list[Finding]:
    """Leaves out the breaches that only follow from another."""
    if len(breaches) < 2:
        return list(breaches)
    rules = all_rules()
    errors = {(b.rule, place) for b in breaches if b.level == "error" for place in _places(b)}
    return [
        breach
        for breach in breaches
        if errors.isdisjoint(
            (cause, place) for cause in rules[breach.rule].follows_from for place in _places(breach)
        )
    ]


def _places(breach: Breach) -> list[Hashable]:
    if breach.call is not None:
        return [("call", breach.call)]
    return [attempt.number for attempt in breach.attempts]
