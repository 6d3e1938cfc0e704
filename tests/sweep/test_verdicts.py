"""Survived, failed cleanly, or a finding. Under `refusal` a reply's content is None."""

import pytest


def assert_clean(result, tally):
    result.stdout.fnmatch_lines([f"* swept in * runs: {tally}."])
    assert result.ret == 0


def assert_finds(result, finding):
    result.stdout.fnmatch_lines(["*= llmfault sweep =*", finding])
    assert result.ret == 1


def test_a_blip_is_survived_and_a_providers_error_is_clean(sweep):
    result = sweep("def test_it(): assert app.ask(max_retries=2) == 'Hello'", "server_error")
    result.stdout.fnmatch_lines(["A: app.py:* in ask", "  .x  server_error"])
    assert_clean(result, "1 survived, 1 failed cleanly")
    result.assert_outcomes(passed=1)


def test_one_bug_from_many_tests_is_listed_once(sweep):
    tests = "@pytest.mark.parametrize('p', ['a b', 'c'])\ndef test_it(p): app.shout(p)"
    result = sweep(tests, "refusal,auth_error", "-v")
    assert_finds(result, "app.py:* in shout: unexpected-error (AttributeError), in 2 tests")
    result.stdout.fnmatch_lines(
        ["  Rerun:  pytest 'test_it.py::test_it[[]a b[]]' --llmfault-sweep=refusal"]
    )
    result.assert_outcomes(passed=2, failed=2)


TESTS_OWN = """
def looks_right(text):
    return text.startswith("H")

@pytest.fixture
def upper():
    return app.ask().upper()

def test_assertion(): assert app.ask() == "Hello"
def test_own_line(): app.ask().upper()
def test_comprehension(): [app.ask()[0] for _ in range(1)]
def test_helper(): looks_right(app.ask())
def test_library(): __import__("re").search("H", app.ask())
def test_fixture(upper): pass
def test_lambda(llmfault): llmfault.run(lambda: app.ask().upper()).result()
def test_skip(): app.ask() or pytest.skip("no reply")
"""


def test_errors_in_the_tests_own_lines_are_clean(sweep):
    assert_clean(sweep(TESTS_OWN, "refusal"), "16 failed cleanly")


def test_an_application_in_the_tests_file_is_an_application(sweep):
    tests = "def loud(): return app.ask().upper()\ndef test_it(): loud()"
    assert_finds(sweep(tests, "refusal"), "test_it.py:* in loud: unexpected-error*")


@pytest.mark.parametrize("is_a_copy", [True, False])
def test_an_installed_copy_of_the_project_is_the_application(sweep, project, is_a_copy):
    code = "import app\ndef loud(): return app.ask().upper()"
    project.makepyfile(
        **{"env/site-packages/shop": code, "src/shop": code if is_a_copy else "other = 1"}
    )
    project.syspathinsert(project.path / "env/site-packages")
    result = sweep("import shop\ndef test_it(): shop.loud()", "refusal")
    if is_a_copy:
        assert_finds(result, "src/shop.py:2 in loud: unexpected-error*")
    else:
        assert_clean(result, "2 failed cleanly")


def test_a_spy_on_the_sdk_is_not_the_line_that_sends(sweep):
    tests = """
from unittest import mock
def test_it():
    sdk = openai.resources.chat.Completions
    with mock.patch.object(sdk, "create", autospec=True, side_effect=sdk.create):
        app.ask()
"""
    sweep(tests, "auth_error").stdout.fnmatch_lines(["A: app.py:* in ask"])


def test_each_request_is_faulted(sweep):
    app = "def two(): ask('a'); return ask('b').upper()"
    result = sweep("def test_it(): app.two()", "refusal", app=app)
    result.stdout.fnmatch_lines(["1 test swept in 4 runs: 1 survived, 3 with a finding."])


def test_a_fault_that_cannot_apply_is_skipped(sweep):
    result = sweep("def test_it(): app.ask()", "unknown_tool,refusal")
    result.stdout.fnmatch_lines(["  --  unknown_tool"])
    assert_clean(result, "2 survived")


RETRYING = """
def stubborn(tries):
    while tries:
        tries -= 1
        try:
            return ask()
        except openai.APIError:
            pass
"""


@pytest.mark.parametrize(
    ("tries", "kind", "rule"),
    [
        (3, "auth_error", "permanent-retried"),
        (3, "rate_limit", "retry-after-ignored"),
        (11, "server_error", "retry-storm"),
        pytest.param(-1, "server_error", "retry-storm", marks=pytest.mark.slow),
    ],
)
def test_rules_on_retries(sweep, tries, kind, rule):
    result = sweep(f"def test_it(): app.stubborn({tries})", kind, app=RETRYING)
    assert_finds(result, f"app.py:* in ask: {rule}, in 1 test")


def test_warnings_and_ignored_rules_fail_nothing(sweep):
    ignore = "-o", "llmfault_ignore=permanent-retried"
    result = sweep(
        "def test_it(): app.stubborn(3)", "server_error,auth_error", *ignore, app=RETRYING
    )
    result.stdout.fnmatch_lines(["Warning: app.py:* in ask: no-backoff", "  Fix:    *"])
    assert_clean(result, "4 survived")


ASKING_AGAIN = """
def lenient():
    try:
        return ask()
    except openai.APIError:
        return None

def sample(n):
    return [(lenient(), time.sleep(1)) for _ in range(n)]

class Cached:
    reply = None
    def ask(self):
        self.reply = self.reply or lenient()
"""


def test_asking_again_is_no_retry(sweep):
    tests = """
def test_samples(): app.sample(2)
def test_cache():
    cached = app.Cached()
    for _ in range(2):
        cached.ask()
        time.sleep(0.01)
"""
    assert_clean(sweep(tests, "auth_error,rate_limit", app=ASKING_AGAIN), "12 survived")


@pytest.mark.slow
def test_a_tool_loop_without_a_limit(sweep):
    app = """
def agent():
    tools = [{"type": "function", "function": {"name": "look", "parameters": {}}}]
    http, turns = httpx.Client(transport=httpx.MockTransport(answer)), user("Hi")
    while True:
        body = {"model": "gpt-4o", "messages": turns, "tools": tools}
        reply = http.post("https://api.openai.com/v1/chat/completions", json=body).json()
        turns.append(reply["choices"][0]["message"])
        if not (calls := turns[-1].get("tool_calls")):
            return
        turns += [{"role": "tool", "tool_call_id": c["id"], "content": "ok"} for c in calls]
"""
    result = sweep("def test_it(): app.agent()", "tool_loop", app=app)
    assert_finds(result, "app.py:* in agent: endless-loop, in 1 test")


def test_no_timeout(sweep):
    result = sweep("def test_it(): app.ask(timeout=None)", "hang")
    assert_finds(result, "app.py:* in ask: no-timeout, in 1 test")


BLOCKING = """
async def blocking():
    return ask(max_retries=1)
"""


@pytest.mark.parametrize(
    ("call", "status"), [("await app.blocking()", 1), ("app.ask(max_retries=1)", 0)]
)
def test_only_the_application_is_blamed_for_blocking_the_loop(sweep, call, status):
    result = sweep(
        f"@pytest.mark.asyncio\nasync def test_it(): {call}", "unavailable", app=BLOCKING
    )
    assert ("loop-blocked" in result.stdout.str(), result.ret) == (bool(status), status)


def test_a_mock_that_runs_out_of_replies_is_clean(sweep):
    tests = """
def test_it():
    replies = [app.answer(None)]
    app.careless(lambda request: replies.pop())
"""
    app = """
def careless(handler):
    try:
        return ask(handler=handler) or ask("Try harder", handler=handler)
    except Exception as error:
        return error.status_code
"""
    assert_clean(sweep(tests, "refusal", app=app), "2 failed cleanly")


def test_respx_assert_all_called_is_clean(sweep):
    tests = """
@pytest.fixture
def route():
    import httpx, respx
    with respx.mock(assert_all_called=True) as router:
        router.post("https://api.openai.com/v1/chat/completions").respond(json=completion("Hi"))
        yield httpx.Client()

def test_it(route):
    try:
        chat(http_client=route, max_retries=1)
    except openai.APIError:
        pass
"""
    assert_clean(sweep(tests, "server_error"), "1 survived, 1 failed cleanly")


def test_with_run_the_rules_on_results_apply(sweep):
    result = sweep("def test_it(llmfault): llmfault.run(app.ask)", "max_tokens")
    assert_finds(result, "app.py:* in ask: bad-reply-accepted, in 1 test")


def test_a_tests_own_faults_stay_and_its_fallback_is_swept(sweep):
    tests = "@pytest.mark.llm_faults('auth_error')\ndef test_it(): app.with_fallback()"
    app = """
def with_fallback():
    try:
        return ask()
    except openai.APIError:
        return shout("Again")
"""
    result = sweep(tests, "refusal", app=app)
    result.stdout.fnmatch_lines(["With refusal once, at request 2:", "*: 2 with a finding."])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("handler", "reason"),
    [
        ("__import__('socket').getaddrinfo('api.anthropic.com', 443)", "HarnessError: Refused *"),
        ("pytest.fail('Timeout (>1.0s) from pytest-timeout.')", "pytest-timeout stopped it"),
    ],
)
def test_a_run_that_the_simulation_could_not_finish_is_not_judged(sweep, handler, reason):
    tests = f"""
def test_it():
    try:
        app.ask()
    except openai.APIError:
        {handler}
"""
    result = sweep(tests, "auth_error")
    result.stdout.fnmatch_lines(["  [?][?]  auth_error", f"Not judged: {reason}"])
    assert_clean(result, "2 not judged")
