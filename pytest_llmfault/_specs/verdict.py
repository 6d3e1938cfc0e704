"""Judges a history by the default rules and some specs."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.scenarios import Action
from pytest_llmfault._model.snapshots import Reader
from pytest_llmfault._model.validation import check_choice, check_function, unknown
from pytest_llmfault._specs import defaults
from pytest_llmfault._specs.blame import attributed
from pytest_llmfault._specs.rules import Rule, explanations
from pytest_llmfault._specs.spec import Complaint, Spec


@dataclass(frozen=True)
class Verdict:
    """Plain data, in which a spec is known by its `repr`."""

    findings: list[Finding] = field(default_factory=list)  # errors first
    failures: list[Finding] = field(default_factory=list)  # the findings that fail the test
    # Each spec without evidence, and what to inject for it.
    unexercised: dict[str, str] = field(default_factory=dict)
    # The clauses of each spec that the history put to the test.
    clauses: dict[str, frozenset[str]] = field(default_factory=dict)

    def without(self, accepts: Callable[[Finding], bool], *, warnings: bool = False) -> "Verdict":
        """Drops the failures that a baseline accepts and, if asked to, the warnings."""
        offered = self.findings if warnings else self.failures
        gone = {id(finding) for finding in offered if accepts(finding)}
        return replace(
            self,
            findings=[finding for finding in self.findings if id(finding) not in gone],
            failures=[finding for finding in self.failures if id(finding) not in gone],
        )


@cache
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
    excuses: Callable[[Finding], bool] = lambda finding: False,
) -> Verdict:
    """`excuses` lets an explorer allow a finding on the evidence of a run without faults."""
    ignored, specs = check_rule_ids(ignore), check_specs(specs)
    if answer is not None:
        check_function("answer", answer, "from a call's result to its text")
    for spec in specs:
        spec.check_providers(record.providers)
    analysis = Analysis(record, answer)

    def excused(complaint: Complaint) -> bool:
        return any(spec.excuses(complaint, analysis) for spec in specs)

    found: list[Finding] = []
    clauses: dict[str, frozenset[str]] = {}
    unexercised: dict[str, str] = {}
    for spec in specs:
        evidence = list(spec.judge(analysis, excused))
        found += (item for item in evidence if isinstance(item, Finding))
        name = repr(spec)
        clauses[name] = frozenset(item for item in evidence if isinstance(item, str))
        if not evidence:
            unexercised[name] = spec.advice(record)
    found += (finding for finding in defaults.check(analysis) if not excused(finding))
    reported = _unexplained([finding for finding in found if finding.rule not in ignored])
    rules = all_rules()
    findings = [
        attributed(finding, rules[finding.rule], analysis)
        for finding in reported
        if not excuses(finding)
    ]
    findings.sort(key=lambda finding: finding.level != "error")
    failures = [finding for finding in findings if strict or finding.level == "error"]
    return Verdict(findings, failures, unexercised, clauses)


def _unexplained(findings: list[Finding]) -> list[Finding]:
    """Leaves out each finding that an error in the same call explains."""
    errors: dict[Hashable, set[str]] = defaultdict(set)
    for finding in findings:
        if finding.level != "error":
            continue
        for place in _places(finding):
            errors[place].add(finding.rule)
    return [
        finding
        for finding in findings
        if not any(explanations(finding, "call", errors[place]) for place in _places(finding))
    ]


def _places(finding: Finding) -> list[Hashable]:
    """The call of a finding or, if it has none, its attempts."""
    if finding.call is not None:
        return [("call", finding.call)]
    return [attempt.number for attempt in finding.attempts]


@dataclass(frozen=True)
class Policy:
    """The arguments of `check`."""

    specs: tuple[Spec, ...] = ()
    answer: Reader | None = None
    strict: bool = False
    ignore: tuple[str, ...] = ()

    @property
    def readers(self) -> list[Reader]:
        """The user's functions that judging applies to results."""
        return [*filter(None, [self.answer]), *(fn for spec in self.specs for fn in spec.readers)]

    def ignoring(self, rules: Iterable[str]) -> "Policy":
        return replace(self, ignore=(*self.ignore, *rules))

    def for_scenario(self, actions: Sequence[Action]) -> "Policy":
        """A spec that needs no traffic is judged once, in the scenario that has none."""
        specs = (spec for spec in self.specs if spec.needs_sdk_errors != bool(actions))
        return replace(self, specs=tuple(specs))

    def judge(self, record: Record) -> Verdict:
        return judge(record, self.specs, answer=self.answer, strict=self.strict, ignore=self.ignore)
