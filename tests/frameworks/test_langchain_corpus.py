"""The corpus's LangChain application."""

import functools

import pytest

from fixtures.corpus import langchain_fallbacks as app
from pytest_llmfault import SpecViolation
from tests.explorer.pasting import QUICK, reproductions, run_pasted


def test_langchains_fallbacks_keep_their_policy(llmfault):
    coverage = llmfault.verify(app.make_app, *app.SPECS)
    assert coverage.targets == ("openai/gpt-4o", "anthropic/claude-sonnet-5")


def test_langchains_default_is_to_wait_for_ever(llmfault):
    with pytest.raises(SpecViolation) as raised:
        llmfault.verify(functools.partial(app.make_app, timeout=None), settings=QUICK)
    with pytest.raises(SpecViolation, match="no-timeout"):
        run_pasted(reproductions(raised.value)["no-timeout"])
