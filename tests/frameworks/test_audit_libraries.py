"""The audit of public libraries, each used as its own quickstart does."""

import asyncio
import linecache

import pytest

from pytest_llmfault import SpecViolation, faults
from tests.audit.support import audited

# Each is imported here, before simulated time begins.
agno_agent = pytest.importorskip("agno.agent")
agno_openai = pytest.importorskip("agno.models.openai")
dspy = pytest.importorskip("dspy")
groq = pytest.importorskip("groq")
mistral = pytest.importorskip("mistralai.client")


def user(prompt):
    return [{"role": "user", "content": prompt}]


def with_agno():
    agent = agno_agent.Agent(model=agno_openai.OpenAIChat(id="gpt-4o"), telemetry=False)
    return lambda prompt: agent.run(prompt).content


def with_groq():
    client = groq.Groq()
    return lambda prompt: client.chat.completions.create(model="llama", messages=user(prompt))


def with_dspy():
    predict = dspy.Predict("question -> answer")
    predict.set_lm(dspy.LM("openai/gpt-4o", cache=False))
    return lambda prompt: predict(question=prompt)


def test_a_librarys_except_is_the_line_to_mend():
    finding = audited(f"{__name__}:with_agno").cases[0].finding
    assert (finding.rule, finding.impact, finding.owner) == ("error-as-answer", "high", "agno")
    assert linecache.getline(finding.at.file, finding.at.line).strip().startswith("except ")


def test_a_bare_sdk_has_only_low_findings():
    findings = [case.finding for case in audited(f"{__name__}:with_groq").cases]
    assert {(finding.impact, finding.owner) for finding in findings} == {("low", "sdk")}


def test_dspy_is_audited_through_its_own_http_stack():
    found = audited(f"{__name__}:with_dspy")
    assert [case.finding.rule for case in found.cases if case.finding.impact != "low"] == []
    assert found.policy.specs[0].max_attempts == 4


@pytest.mark.parametrize(
    "fault",
    [faults.connect_error(), faults.connection_reset(), faults.hang(), faults.stream_cut()],
    ids=repr,
)
def test_dspys_async_stack_takes_faults(llmfault, fault):
    llmfault.inject(fault)
    (reply,) = asyncio.run(dspy.LM("openai/gpt-4o", cache=False).acall("Hi"))
    assert [attempt.outcome for attempt in llmfault.history.attempts] == ["failed", "ok"]
    assert reply.startswith("Simulated reply")


def test_mistrals_own_retries_are_the_sdks(llmfault):
    backoff = mistral.utils.BackoffStrategy(500, 5000, 2, 60_000)
    config = mistral.utils.RetryConfig("backoff", backoff, True)
    client = mistral.Mistral(api_key="dummy", retry_config=config)
    llmfault.inject(faults.unavailable(times=11))
    llmfault.run(lambda: client.chat.complete(model="mistral-large-latest", messages=user("Hi")))
    assert [attempt.sdk_retry for attempt in llmfault.history.attempts] == list(range(12))
    with pytest.raises(SpecViolation, match="retry-storm"):
        llmfault.check()
