"""Cassettes through the marker and the command line."""

import pytest
import yaml

from tests.cassette.support import replay

MODULE = """
import openai, pytest
from hypothesis import given, settings
from pytest_llmfault import strategies
from tests.cassette.support import ask

client = openai.OpenAI(base_url={url!r})
"""


@pytest.fixture
def run(pytester, provider, pytestconfig, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))

    def run(source, *arguments):
        pytester.makepyfile(test_it=MODULE.format(url=provider.url) + source)
        pytester.makeconftest("import tests.offline; tests.offline.block_network()")
        return pytester.runpytest_subprocess(*arguments)

    return run


def prompts(path):
    return [one["request"]["body"] for one in yaml.safe_load(path.read_text())["interactions"]]


@pytest.mark.slow
def test_the_flag_records_passing_tests_and_pays_once_for_all_examples(run, pytester, provider):
    source = """
@pytest.mark.llm_faults(cassette="tapes/plain.yaml")
def test_plain():
    assert ask("a", client)

@pytest.mark.llm_faults(cassette="tapes/failed.yaml")
def test_fails():
    assert not ask("b", client)

@pytest.mark.llm_faults(
    strategies.plans(), cassette="tapes/drawn.yaml", settings=settings(max_examples=25)
)
def test_drawn(llmfault):
    llmfault.run(ask, "c", client, stream=True)

@pytest.mark.llm_faults(cassette="tapes/given.yaml")
@settings(max_examples=25, deadline=None)
@given(plan=strategies.plans())
def test_given(llmfault, plan):
    llmfault.inject(plan)
    llmfault.run(ask, "e", client)

@pytest.mark.llm_faults(
    strategies.plans(kinds=["auth_error"]), cassette="tapes/failed-later.yaml"
)
def test_fails_in_a_later_example():
    assert ask("d", client)
"""
    run(source, "--llmfault-record=all").assert_outcomes(passed=3, failed=2)
    written = ["drawn.yaml", "failed-later.yaml", "given.yaml", "plain.yaml"]
    folder = pytester.path / "tapes"
    assert sorted(sent["messages"][0]["content"] for sent in provider.requests) == [*"abcde"]
    assert sorted(path.name for path in folder.iterdir()) == written
    assert len(prompts(folder / "drawn.yaml")) == 1
    run(source, "-k", "not fails").assert_outcomes(passed=3)
    assert len(provider.seen) == 5


@pytest.mark.slow
def test_xdist_workers_share_a_cassette(run, pytester):
    source = """
@pytest.mark.parametrize("prompt", "abcdef")
@pytest.mark.llm_faults(cassette="shared.yaml", record="new_episodes")
def test_it(prompt):
    assert ask(prompt, client)
"""
    run(source, "-n2").assert_outcomes(passed=6)
    assert len(set(replay(pytester.path / "shared.yaml", *"abcdef"))) == 6
