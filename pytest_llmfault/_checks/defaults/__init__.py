"""The rules that every history is judged by."""

from collections.abc import Iterator

from pytest_llmfault._checks.analysis import Analysis
from pytest_llmfault._checks.defaults import conduct, replies, retries
from pytest_llmfault._checks.rules import Breach

RULES = (*retries.RULES, *conduct.RULES, *replies.RULES)


def check(analysis: Analysis) -> Iterator[Breach]:
    yield from conduct.check(analysis)
    yield from retries.check(analysis)
    yield from replies.check(analysis)
