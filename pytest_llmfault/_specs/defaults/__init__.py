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
# The rules that a mark in the result would have satisfied.
_ON_MARKS = (replies.BAD_REPLY_ACCEPTED.id, context.ERROR_AS_ANSWER.id)


def check(analysis: Analysis) -> Iterator[Finding]:
    for module in _MODULES:
        for finding in module.check(analysis):
            yield replies.qualified(finding, analysis) if finding.rule in _ON_MARKS else finding
