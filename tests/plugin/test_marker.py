"""The marker and the fixture, through pytest itself."""

import gc

import pytest

from tests.sdks import chat

HEAD = """
import pytest
from pytest_llmfault import faults, specs
from tests.sdks import chat, claude
"""


@pytest.fixture
def run(project):
    def run(source, *args):
        project.makepyfile(test_it=HEAD + source)
        return project.runpytest(*args)

    return run


@pytest.fixture
def early_answer():
    return chat()


@pytest.mark.llm_faults("unavailable")
def test_the_harness_starts_before_other_fixtures(early_answer, llmfault):
    assert len(llmfault.history.attempts) == 2


STACKED = """
pytestmark = [pytest.mark.llm_faults("rate_limit", seed=1), pytest.mark.llm_faults("overloaded")]

@pytest.mark.llm_faults("server_error")
@pytest.mark.llm_faults("gateway_timeout", allow_unfired=False)
class TestIt:
    @pytest.mark.parametrize("n", [pytest.param(1, marks=pytest.mark.llm_faults("hang")), 2])
    @pytest.mark.llm_faults("bad_gateway", allow_unfired=True)
    @pytest.mark.llm_faults("unavailable")
    @pytest.mark.llm_faults("auth_error", target="anthropic")
    def test_order(self, llmfault, n):
        chat(max_retries=9)
        assert [a.fault.kind for a in llmfault.history.attempts[:-1]] == [
            "rate_limit", "overloaded", "server_error", "gateway_timeout", "bad_gateway",
            "unavailable", *["hang"] * (n == 1),
        ]

@pytest.mark.llm_faults("auth_error")
def test_without_the_fixture():
    with pytest.raises(Exception, match="401"):
        chat()
"""


def test_markers_stack_and_the_closest_option_wins(run):
    gc.collect()  # The garbage of earlier tests must not warn during the run.
    run(STACKED, "--strict-markers", "-W", "error").assert_outcomes(passed=3)


def test_an_unfired_fault_is_a_failure_and_not_a_teardown_error(run):
    result = run("""
@pytest.mark.llm_faults("hang", target="anthropic")
def test_it():
    chat()

@pytest.mark.llm_faults("hang")
def test_skipped():
    pytest.skip()
""")
    result.assert_outcomes(failed=1, skipped=1)
    result.stdout.fnmatch_lines(["*faults.hang() on 'anthropic' never fired*", "*openai/gpt-4o*"])


def test_a_failure_shows_the_timeline_and_none_of_our_frames(run):
    result = run("""
@pytest.mark.llm_faults("auth_error")
def test_raises():
    chat()

@pytest.mark.llm_faults(faults.unavailable(times=3))
def test_spec(llmfault):
    llmfault.run(chat)
    llmfault.check(specs.Retry(max_attempts=2))

@pytest.mark.llm_faults("hang")
def test_timeout():
    chat(max_retries=0)

@pytest.mark.llm_faults("hang")
def test_unfired():
    pass

@pytest.mark.llm_faults("unknown_tool")
def test_swallowed():
    claude()

def test_bad_spec(llmfault):
    specs.Backoff(initial=-1)

def test_bad_call(llmfault):
    llmfault.run("Hi")
""")
    result.assert_outcomes(failed=7)
    result.stdout.fnmatch_lines(["*Captured llmfault call*", "*auth_error*"])
    result.stdout.no_fnmatch_line("*pytest_llmfault/*")
    result.stdout.no_fnmatch_line("*contextlib.py*")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("'rate_limt'", "Did you mean 'rate_limit'?"),
        ("casette='a.yaml'", "Did you mean 'cassette'?"),
        ("cassette='gone.yaml'", "gone.yaml"),
        ("'hang', times=2", "faults.rate_limit(times=2)"),
        ("settings=3", "needs a strategy"),
    ],
)
def test_a_bad_marker_spoils_only_its_own_test(run, arguments, message):
    result = run(f"""
@pytest.mark.llm_faults({arguments})
def test_bad(): pass

def test_next(llmfault):
    assert chat()
""")
    result.assert_outcomes(passed=1, errors=1)
    assert message in result.stdout.str()


WARNS = """
def test_it(llmfault):
    llmfault.inject(faults.quota_exhausted(times=3))
    llmfault.run(chat)
    llmfault.check()
"""


def test_warnings_are_listed_and_do_not_fail(run):
    gc.collect()  # The garbage of earlier tests must not warn during the run.
    result = run(WARNS, "-W", "error")
    result.assert_outcomes(passed=1, warnings=1)
    result.stdout.fnmatch_lines(["*ResilienceWarning: sdk-retried-permanent*"])


def test_ignored_rules(run):
    run(WARNS, "-o", "llmfault_ignore=sdk-retried-permanent").assert_outcomes(passed=1, warnings=0)


def test_more_hosts(run):
    source = """
@pytest.mark.llm_faults("unavailable", target="acme")
def test_it():
    chat(base_url="https://llm.example.test/v1")
"""
    run(source, "-o", "llmfault_hosts=llm.example.test = acme").assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("option", "message"),
    [("llmfault_ignore=no-timout", "'no-timeout'"), ("llmfault_hosts=acme", "host = provider")],
)
def test_bad_configuration(run, option, message):
    result = run("", "-o", option)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in result.stderr.str()


def test_dummy_keys_for_clients_built_in_a_conftest(project, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    project.makeconftest("import openai; openai.OpenAI()")
    project.makepyfile("def test_it(): pass")
    assert project.runpytest().ret == pytest.ExitCode.USAGE_ERROR
    project.runpytest("-o", "llmfault_dummy_keys=true").assert_outcomes(passed=1)


def test_unittest(run):
    run("""
import unittest

class Case(unittest.TestCase):
    @pytest.mark.llm_faults("unavailable")
    def test_passes(self):
        self.assertTrue(chat())

    @pytest.mark.llm_faults("unavailable")
    def test_fails(self):
        self.assertFalse(chat())

    @pytest.mark.llm_faults("unavailable")
    def test_skips(self):
        self.skipTest("no")

    @pytest.mark.llm_faults("unavailable")
    @unittest.expectedFailure
    def test_expected(self):
        self.assertFalse(chat())
""").assert_outcomes(passed=1, failed=1, skipped=1, xfailed=1)


@pytest.mark.slow
def test_xdist(project):
    project.makepyfile(test_a=HEAD + STACKED, test_b=HEAD + WARNS)
    project.runpytest_subprocess("-n", "2").assert_outcomes(passed=4, warnings=1)


def test_unused_it_imports_and_patches_nothing(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile("""
        import socket, sys, time, types

        def test_it():
            heavy = {"anthropic", "httpx", "httpx2", "hypothesis", "openai", "time_machine", "vcr"}
            assert not heavy & set(sys.modules)
            assert "pytest_llmfault._plugin" in sys.modules
            assert "pytest_llmfault._clock" not in sys.modules
            assert isinstance(time.sleep, types.BuiltinFunctionType)
            assert socket.getaddrinfo.__module__ == "socket"
    """)
    result = pytester.runpytest_subprocess("-p", "llmfault", "-q")
    result.assert_outcomes(passed=1)
    assert "llmfault" not in result.stdout.str()


def test_a_fault_that_was_not_called(run):
    result = run("@pytest.mark.llm_faults(faults.hang)\ndef test_it(): pass")
    result.stdout.fnmatch_lines(["*write faults.hang()*"])
    result.stdout.no_fnmatch_line("*pytest_llmfault/*")
