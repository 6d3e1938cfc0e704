"""Decides whether a history passes. Pure: no I/O, and no clock."""

from pytest_llmfault._checks import specs as specs  # defines every spec, and so every rule id
from pytest_llmfault._checks.analysis import Analysis
from pytest_llmfault._checks.spec import Spec
from pytest_llmfault._checks.verdict import Verdict, all_rules, check_rule_ids, check_specs, judge
from pytest_llmfault._model.events import Record

__all__ = [
    "Analysis",
    "Spec",
    "Verdict",
    "all_rules",
    "analyse",
    "check_rule_ids",
    "check_specs",
    "judge",
]


def analyse(record: Record) -> Analysis:
    return Analysis(record)
