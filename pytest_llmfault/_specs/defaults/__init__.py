"""The rules that every history is judged by."""

from collections.abc import Iterator

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._specs.defaults import (
    behaviour,
    cancels,
    context,
    endings,
    recovery,
    replies,
    requests,
    retries,
)
from pytest_llmfault._specs.rules import Rule

_MODULES = (behaviour, requests, retries, replies, context, endings, recovery, cancels)
RULES: tuple[Rule, ...] = tuple(rule for module in _MODULES for rule in module.RULES)
_MET_BY_A_MARK = {rule.id for rule in RULES if rule.is_met_by_a_mark}


def check(analysis: Analysis) -> Iterator[Finding]:
    for module in _MODULES:
        for finding in module.check(analysis):
            if finding.rule in _MET_BY_A_MARK:
                finding = replies.with_doubt_about_marks(finding, analysis)
            yield finding
