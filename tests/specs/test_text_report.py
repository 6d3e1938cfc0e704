import pytest

from pytest_llmfault import SpecViolation, faults
from pytest_llmfault._model.events import Record
from pytest_llmfault._reports import plain, violation_text
from tests.specs.apps import gpt, retrying

KEY = "sk-proj-" + "a1B2" * 12


def report(llmfault):
    with pytest.raises(SpecViolation) as caught:
        llmfault.check()
    return str(caught.value)


def test_a_failure_explains_itself(llmfault):
    llmfault.inject(faults.rate_limit(retry_after=30))
    llmfault.run(retrying(gpt, obey=False), "hi")
    text = report(llmfault)
    assert "Expected: a wait of at least 30 s after #1 (rate_limit)" in text
    assert "Observed: the application resent it after 1 s" in text
    assert "apps.py:" in text
    assert "> 1.000s    #2 openai/gpt-4o -> 200 ok  (retry after 1 s)" in text


def test_like_findings_are_grouped_and_the_timeline_is_bounded(llmfault):
    llmfault.outage(faults.rate_limit(retry_after=30))
    for number in range(20):
        llmfault.run(retrying(gpt, [1], obey=False), f"question {number}")
    text = report(llmfault)
    assert text.count("ERROR retry-after-ignored") == 1
    assert "19 more cases like this" in text
    assert len(llmfault.history.timeline().splitlines()) == 41


def test_like_attempts_are_folded(llmfault):
    llmfault.outage()
    llmfault.run(retrying(gpt, [1] * 9), "hi")
    assert "... 7 more like it" in llmfault.history.timeline()


@pytest.mark.parametrize("padding", range(0, 60, 10))
def test_a_prompt_stays_text_and_keeps_its_secrets(llmfault, padding):
    llmfault.run(gpt, f"\x1b[2J\u202e{'x ' * padding}\n{KEY}")
    text = llmfault.history.timeline()
    assert all(line.isprintable() for line in text.splitlines())
    assert "a1B2" not in text


def test_plain_leaves_ordinary_text_alone():
    text = "Größe 大 task-force-of-considerable-length"
    assert plain(text) == text
    assert plain(f"a\x00\ud800 {KEY}") == r"a\x00\ud800 sk-***"


def test_the_reproduction_comes_last():
    assert violation_text([], Record(), "a()\nb()").endswith("Reproduce with:\n    a()\n    b()")
