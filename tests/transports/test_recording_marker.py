"""pytest-recording's `@pytest.mark.vcr`, beside our own marker and fixture."""

import pytest
import yaml

TESTS = """
import pytest
from pytest_llmfault import LLMFault, faults
from tests.sdks import achat, achat_stream, chat, chat_stream

SCRIPT = faults.unavailable(), faults.stream_cut(after=2)

def exercise(harness, ask, stream):
    assert harness.run(stream, base_url=URL).value == ["from ", "the "]
    assert harness.run(stream, base_url=URL).result() == ["from ", "the ", "server"]
    assert harness.run(ask, base_url=URL).result() == "from the server"
    assert [attempt.status for attempt in harness.history.attempts] == [503, 200, 200, 200]

@pytest.mark.vcr
@pytest.mark.llm_faults(*SCRIPT)
def test_vcr_above(llmfault):
    exercise(llmfault, chat, chat_stream)

@pytest.mark.llm_faults(*SCRIPT)
@pytest.mark.vcr
def test_vcr_below(llmfault):
    exercise(llmfault, achat, achat_stream)

@pytest.mark.vcr
def test_harness_inside():
    with LLMFault() as harness:
        harness.inject(*SCRIPT)
        exercise(harness, chat, chat_stream)

class TestHarnessOutside:
    @pytest.fixture(scope="class")
    @staticmethod
    def harness():
        with LLMFault() as harness:
            yield harness

    @pytest.mark.vcr
    def test_it(self, harness):
        harness.inject(*SCRIPT)
        exercise(harness, achat, achat_stream)
"""


@pytest.mark.slow
def test_records_only_healthy_replies_and_replays_them(project, server):
    project.makepyfile(test_taped=f"URL = {server.url!r}\n{TESTS}")
    for mode in ("once", "none"):
        project.runpytest(f"--record-mode={mode}").assert_outcomes(passed=4)
        assert len(server.seen) == 8
    tapes = [yaml.safe_load(path.read_text()) for path in project.path.rglob("*.yaml")]
    statuses = [[i["response"]["status"]["code"] for i in tape["interactions"]] for tape in tapes]
    assert statuses == [[200, 200]] * 4
