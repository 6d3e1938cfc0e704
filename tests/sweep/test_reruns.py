"""Which tests are rerun, and what a rerun may not touch."""

import re
import sys

import pytest

from tests.loopback import loopback_server

KINDS_OF_TEST = """
import unittest
built = []

@pytest.fixture
def fresh(tmp_path, caplog, monkeypatch):
    assert not any(tmp_path.iterdir())
    (tmp_path / "used").touch()

def test_fixtures(fresh): app.shout()

class TestClass:
    def test_method(self):
        assert not vars(self)
        self.used = True
        app.shout()

class Case(unittest.TestCase):
    def setUp(self): self.prompts = ["Hi"]
    def test_case(self): app.shout(self.prompts.pop())
    def test_subtest(self):
        with self.subTest(): app.shout()

class AsyncCase(unittest.IsolatedAsyncioTestCase):
    async def test_case(self): await app.ashout()

@pytest.mark.asyncio
async def test_asyncio(): await app.ashout()

@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_anyio(anyio_backend): await app.ashout()

def test_fixture_of_ours(llmfault):
    llmfault.reply("Hey")
    assert llmfault.run(app.shout).result() == "HEY"

def test_thread():
    from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor() as pool: pool.submit(app.shout).result()
"""


def test_every_kind_of_test_is_swept(sweep):
    app = "async def ashout(): return (await aask()).upper()"
    result = sweep(KINDS_OF_TEST, "refusal", app=app)
    result.stdout.fnmatch_lines(["9 tests swept in 18 runs: 18 with a finding."])
    result.assert_outcomes(passed=9, failed=9)


@pytest.mark.slow
def test_aiohttp_is_swept(sweep):
    app = """
import aiohttp
async def raw(url):
    async with aiohttp.ClientSession() as session:
        async with session.post(url, json={"model": "m", "messages": user("Hi")}) as response:
            return (await response.json())["choices"]
"""
    with loopback_server() as server:
        tests = f"def test_it(): asyncio.run(app.raw('{server.url}/v1/chat/completions'))"
        result = sweep(tests, "server_error", app=app)
    result.stdout.fnmatch_lines(["app.py:* in raw: unexpected-error (KeyError), in 1 test"])
    assert len(server.seen) == 1


def test_a_reply_takes_some_time_unless_the_test_keeps_simulated_time(sweep):
    tests = """
def test_duration():
    start = time.perf_counter()
    app.ask()
    assert time.perf_counter() - start > 0
def test_exact(llmfault):
    assert llmfault.run(app.ask).duration == 0
"""
    sweep(tests, "auth_error").stdout.fnmatch_lines(["2 tests swept in 4 runs*"])


def test_a_test_of_a_recorded_error_is_swept(sweep):
    tests = """
def test_it():
    with pytest.raises(openai.BadRequestError):
        app.shout(handler=lambda request: httpx.Response(400, json={}))
"""
    app = "def shout(**options): return ask(**options).upper()"
    result = sweep(tests, "refusal", app=app)
    result.stdout.fnmatch_lines(["app.py:* in shout: unexpected-error (AttributeError), in 1 test"])


def test_the_tracer_of_a_debugger_or_of_coverage_is_put_back(sweep):
    def tracer(frame, event, arg):
        return None

    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        result = sweep("def test_it(): app.ask()", "auth_error")
        after = sys.gettrace()
    finally:
        sys.settrace(before)
    result.stdout.fnmatch_lines(["1 test swept in 2 runs*"])
    assert after is tracer


def test_only_passing_tests_with_a_request_are_rerun(sweep, monkeypatch):
    tests = """
@pytest.fixture(autouse=True)
def log(request):
    request.config.runs.append(request.node.name)

@pytest.fixture
def broken():
    yield
    raise OSError

def test_swept(): app.ask()
def test_plain(): pass
def test_other_http(): httpx.Client(transport=httpx.MockTransport(app.answer)).post("http://a.test/responses")
def test_failing(): assert not app.ask()
def test_teardown(broken): app.ask()
@pytest.mark.xfail
def test_xpass(): app.ask()
"""
    monkeypatch.setattr(pytest.Config, "runs", runs := [], raising=False)
    sweep(tests, "auth_error").assert_outcomes(passed=4, failed=1, errors=1, xpassed=1)
    assert len(set(runs[:6])) == 6
    assert set(runs[6:]) == {"test_swept"}


def test_the_ordinary_run_is_real_and_the_reruns_reach_nothing(sweep):
    with loopback_server() as server:
        tests = f"""
@pytest.fixture(scope="module")
def wide(): return chat(base_url="{server.url}")

def test_it(wide):
    print("said:", chat(base_url="{server.url}"), "llmfault" in str(type(time.time)))
"""
        result = sweep(tests, "server_error", "-rP")
    result.stdout.fnmatch_lines(["said: from the server False", "1 test swept in 2 runs*"])
    assert len(server.seen) == 2


FALLING_BACK = """
def test_it():
    try:
        assert chat(base_url=URL, max_retries=0) == "from the server"
    except openai.APIError:
        chat(base_url=URL + "/other", model="small")
"""


@pytest.mark.parametrize("mode", ["once", "new_episodes", "all", "rewrite"])
@pytest.mark.slow
def test_reruns_never_record(sweep, mode):
    watch = """
pytestmark = pytest.mark.vcr
@pytest.fixture(scope="module", autouse=True)
def note_cassette():
    import pathlib
    yield
    [file] = pathlib.Path("cassettes").rglob("*.yaml")
    print("cassette:", file.stat().st_mtime_ns, file.stat().st_size)
"""
    with loopback_server() as server:
        tests = f"URL = {server.url!r}{watch}{FALLING_BACK}"
        result = sweep(tests, "auth_error", f"--record-mode={mode}", "-s")
    result.stdout.fnmatch_lines(["1 test swept in 2 runs: 1 survived, 1 failed cleanly."])
    assert server.seen == ["/chat/completions"]
    before, after = re.findall(r"cassette: (\d+ \d+)", result.stdout.str())
    assert before == after


def test_reruns_never_record_to_a_cassette_of_ours(sweep, project):
    with loopback_server() as server:
        marker = "pytestmark = pytest.mark.llm_faults(cassette='c.yaml')"
        tests = f"URL = {server.url!r}\n{marker}{FALLING_BACK}"
        result = sweep(tests, "auth_error", "--llmfault-record=all")
    result.stdout.fnmatch_lines(["1 test swept in 2 runs: 1 survived, 1 failed cleanly."])
    assert server.seen == ["/chat/completions"]
    assert "small" not in (project.path / "c.yaml").read_text()


@pytest.mark.parametrize(
    ("test", "reason"),
    [
        (
            "from hypothesis import given, strategies as st\n"
            "@given(st.booleans())\ndef test_it(b): app.ask()",
            "Hypothesis runs it",
        ),
        (
            "from pytest_llmfault import LLMFault\ndef test_it():\n  with LLMFault(): app.ask()",
            "it runs simulations of its own",
        ),
        ("@pytest.mark.llm_faults(upstream='live')\ndef test_it(): app.ask()", "it asks for upstr"),
        (
            "@pytest.mark.llm_faults(virtual_time=False)\ndef test_it(): app.ask()",
            "it runs in real",
        ),
        (
            "cached = __import__('functools').cache(app.ask)\ndef test_it(): cached()",
            "it sends no request when rerun",
        ),
        (
            "once = ['Hi']\ndef test_it(): app.ask(once.pop())",
            "it fails when rerun offline without a fault: IndexError",
        ),
    ],
)
@pytest.mark.slow
def test_what_cannot_be_swept_is_named(sweep, test, reason):
    result = sweep(test, "hang")
    result.stdout.fnmatch_lines([f"Not swept: {reason}*", "  test_it.py::test_it", "Nothing was*"])
    assert result.ret == pytest.ExitCode.NO_TESTS_COLLECTED


BREAKER = """
import pybreaker
breaker = pybreaker.CircuitBreaker(fail_max=1, reset_timeout=60, success_threshold=2)

def guarded():
    try:
        return breaker.call(ask)
    except pybreaker.CircuitBreakerError as error:
        if not error.__context__:
            return None.text  # only a breaker that is open beforehand leads here
        raise
"""
COOL_DOWN = """
down_until = 0

def guarded():
    global down_until
    if time.time() < down_until:
        return None.text
    try:
        return ask()
    except openai.APIError:
        down_until = time.time() + 300
        raise
"""
LATCH = """
class Latch:
    dead = False
    def ask(self):
        if self.dead:
            return None.text
        self.dead = True
        ask()
        self.dead = False

guarded = Latch().ask
"""
TWO_TESTS = "def test_a(): app.guarded()\ndef test_b(): app.guarded()"


@pytest.mark.parametrize("app", [BREAKER, COOL_DOWN], ids=["breaker", "cool-down"])
def test_module_state_that_time_heals_changes_no_verdict(sweep, app):
    result = sweep(TWO_TESTS, "server_error,auth_error", app=app)
    result.stdout.fnmatch_lines(["2 tests swept in 8 runs: 8 failed cleanly."])
    result.assert_outcomes(passed=2)


@pytest.mark.parametrize("scope", ["module", "session"])
@pytest.mark.slow
def test_a_spoilt_wider_fixture_is_rebuilt(sweep, scope):
    tests = f"""
@pytest.fixture(scope="{scope}")
def latch(): return app.Latch()
def test_a(latch): latch.ask()
def test_b(latch): latch.ask()
"""
    result = sweep(tests, "server_error,auth_error", app=LATCH)
    result.stdout.fnmatch_lines(["2 tests swept in 8 runs: 8 failed cleanly."])


def test_module_state_that_nothing_heals_is_reported_and_is_no_finding(sweep):
    result = sweep(TWO_TESTS, "server_error", app=LATCH)
    result.stdout.fnmatch_lines(
        [
            "Not swept: it fails when rerun*",
            "  test_it.py::test_b",
            "Partly swept: it stopped after 1 of 2 runs, because server_error once, at request 1 *",
            "The sweep included 0 of the 2 passing tests that asked a model (0%).",
        ]
    )
    result.assert_outcomes(passed=2)


@pytest.mark.slow
def test_a_long_batch_is_cut_short_and_says_so(sweep, monkeypatch):
    monkeypatch.setattr("pytest_llmfault._sweep.sweeper.MAX_REQUESTS_PER_SITE", 2)
    result = sweep("def test_it(): [app.ask(p) for p in 'abc']", "auth_error")
    result.stdout.fnmatch_lines(["Partly swept: only the first 2 *", "1 test swept in 4 runs*"])


def test_ctrl_c_tears_down_and_writes_no_baseline(project, write):
    write("""
@pytest.fixture(scope="session")
def wide():
    yield
    print("torn down")

def test_it(wide):
    try:
        app.ask()
    except openai.APIError:
        raise KeyboardInterrupt
""")
    flags = "--llmfault-sweep=hang", "--llmfault-baseline=b.json", "--llmfault-update-baseline"
    result = project.runpytest(*flags, "-s", no_reraise_ctrlc=True)
    result.stdout.fnmatch_lines(["The sweep was cut short, with 1 test to go."])
    assert result.ret == pytest.ExitCode.INTERRUPTED
    assert result.stdout.str().count("torn down") == 2
    assert not (project.path / "b.json").exists()
    from pytest_llmfault._transports.patches import providers

    assert providers == []
