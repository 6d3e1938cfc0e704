"""The audit of the corpus's LangChain application."""

from fixtures.corpus import langchain_fallbacks
from tests.audit.support import assert_recovers, audited, run_printed


def test_recovers_langchains_policy():
    found = audited("fixtures.corpus.langchain_fallbacks:make_app")
    assert_recovers(found, langchain_fallbacks.SPECS)
    run_printed(found.policy.test, examples=20)
