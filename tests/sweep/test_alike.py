"""The default sweep skips runs that are alike, and finds what the exhaustive one finds."""

import re

import pytest

# Each function is safe with one value and has a bug with another, on the same healthy lines.
APP = """
import contextlib, functools, logging, os, pathlib
import tenacity

def choose(prompt="Hi"):
    return client().chat.completions.create(model="gpt-4o", messages=user(prompt)).choices[0]

def whole(choice, is_cut):
    if is_cut:
        raise RuntimeError("The reply is not whole.")
    return choice.message.content

def flag_first(strict):
    choice = choose()
    return whole(choice, strict and choice.finish_reason != "stop")

def flag_last(strict):
    choice = choose()
    return whole(choice, choice.finish_reason != "stop" and strict)

def allowing(*reasons):
    choice = choose()
    return whole(choice, choice.finish_reason not in reasons)

def by_prompt(prompt):
    choice = choose(prompt)
    return whole(choice, choice.finish_reason != "stop" and len(prompt) < 5)

def by_environment():
    choice = choose()
    return whole(choice, choice.finish_reason != "stop" and "LENIENT" not in os.environ)

class Strict:
    refused = ("length",)
    def ask(self):
        choice = choose()
        return whole(choice, choice.finish_reason in self.refused)

class Lenient(Strict):
    refused = ()

def finish(convert):
    return convert(choose().message.content)

def retrying(errors):
    try:
        return choose().message.content
    except errors:
        time.sleep(1)
        return choose().message.content

LENIENT = False

def by_global():
    choice = choose()
    return whole(choice, choice.finish_reason != "stop" and not LENIENT)

class Settings:
    __slots__ = ("lenient",)
    def __init__(self, lenient):
        self.lenient = lenient

@functools.cache
def settings():
    return Settings(False)

def by_cached_settings():
    choice = choose()
    return whole(choice, choice.finish_reason != "stop" and not settings().lenient)

class Private:
    def __init__(self, strict):
        self.__strict = strict
    def ask(self):
        choice = choose()
        return whole(choice, choice.finish_reason != "stop" and self.__strict)

class Options:
    def __init__(self, strict):
        self.strict = strict
    def as_dict(self):
        return vars(self)

def by_options(options):
    choice = choose()
    return whole(choice, choice.finish_reason != "stop" and options.as_dict()["strict"])

def by_closure(strict):
    def check(choice):
        return whole(choice, choice.finish_reason != "stop" and strict)
    return check(choose())

MODE = pathlib.Path("mode")

def by_file():
    choice = choose()
    return whole(choice, choice.finish_reason != "stop" and MODE.read_text() == "strict")

async def in_a_task(strict):
    async def child():
        return choose()
    choice = await asyncio.create_task(child())
    return whole(choice, choice.finish_reason != "stop" and strict)

def show(text, is_loud):
    print(text.upper() if not text and is_loud else text)

def second_line(client):
    choice = client.chat.completions.create(model="gpt-4o", messages=user("Hi")).choices[0]
    if choice.finish_reason != "stop":
        raise RuntimeError("Cut after " + choice.message.content.split("\\n")[1])

def by_status(statuses):
    try:
        return ask()
    except openai.APIStatusError as error:
        if error.status_code in statuses:
            ask()
        raise

def resend_on(status, statuses):
    if status in statuses:
        ask()

def by_helper(statuses):
    try:
        return ask()
    except openai.APIStatusError as error:
        resend_on(error.status_code, statuses)
        raise

def by_kept_error(statuses):
    errors = []
    try:
        return ask()
    except openai.APIStatusError as error:
        errors.append(error)
    resend_on(errors[0].status_code, statuses)
    raise errors[0]

def suppressing(errors):
    with contextlib.suppress(errors):
        return ask()
    return ask()

@contextlib.contextmanager
def resending(statuses):
    try:
        yield
    except openai.APIStatusError as error:
        if error.status_code in statuses:
            ask()
        raise

def managed(statuses):
    with resending(statuses):
        return ask()

def by_retrier(errors):
    retry = tenacity.retry_if_exception_type(errors)
    return tenacity.Retrying(retry=retry, stop=tenacity.stop_after_attempt(2))(ask)

def by_response(statuses):
    http = httpx.Client(transport=httpx.MockTransport(answer))
    for _ in range(2):
        body = {"model": "gpt-4o", "messages": user("Hi")}
        response = http.post("https://api.openai.com/v1/chat/completions", json=body)
        if response.status_code not in statuses:
            break
    response.raise_for_status()

def tidy(names):
    try:
        return ask()
    except Exception as error:
        logging.getLogger("app").info("It failed: %s", error)
        raise
    finally:
        names.clear()
"""
CUT = "max_tokens", "bad-reply-accepted"
# The first fault is the probe, and both tests treat it alike. They differ in a later one.
RESENT = "auth_error,permission_denied,bad_request", "permanent-retried"
DENIED = "openai.PermissionDeniedError"
# Each has a test's body, a safe `value` and a buggy one, the faults, and the rule that is broken.
PAIRS = {
    "a flag before the check": ("app.flag_first(value)", "True", "False", *CUT),
    "a flag after the check": ("app.flag_last(value)", "True", "False", *CUT),
    "a setting": ("app.allowing(*value)", "['stop']", "['stop', 'length']", *CUT),
    "the prompt": ("app.by_prompt(value)", "'Hi'", "'Hi there'", *CUT),
    "the environment": (
        "monkeypatch.setenv(value, '1')\n    app.by_environment()",
        "'STRICT'",
        "'LENIENT'",
        *CUT,
    ),
    "a patched global": (
        "monkeypatch.setattr(app, 'LENIENT', value)\n    app.by_global()",
        "False",
        "True",
        *CUT,
    ),
    "cached settings": (
        "app.settings().lenient = value\n    app.by_cached_settings()",
        "False",
        "True",
        *CUT,
    ),
    "a file": (
        "app.pathlib.Path('mode').write_text(value)\n    app.by_file()",
        "'strict'",
        "'lenient'",
        *CUT,
    ),
    "a subclass": ("bot = value()\n    bot.ask()", "app.Strict", "app.Lenient", *CUT),
    "a private attribute": ("bot = app.Private(value)\n    bot.ask()", "True", "False", *CUT),
    "a whole object": ("app.by_options(app.Options(value))", "True", "False", *CUT),
    "a closure": ("app.by_closure(value)", "True", "False", *CUT),
    "a flag in another task": (
        "work = app.in_a_task(value)\n    asyncio.run(work)",
        "True",
        "False",
        *CUT,
    ),
    "the use of the result": (
        "app.finish(value)",
        "bool",
        "len",
        "refusal",
        "unexpected-error (TypeError)",
    ),
    "a later call": (
        "text = app.ask()\n    app.show(text, value)",
        "False",
        "True",
        "refusal",
        "unexpected-error (AttributeError)",
    ),
    "the reply": (
        "app.second_line(app.client(lambda _: httpx.Response(200, json=completion(value))))",
        r"'a\nb c d e f g h i j k'",
        "'a b c d e f g h i j k'",
        "max_tokens",
        "unexpected-error (IndexError)",
    ),
    "the errors that are retried": ("app.retrying(value)", "KeyError", DENIED, *RESENT),
    "the errors that are suppressed": ("app.suppressing(value)", "KeyError", DENIED, *RESENT),
    "a retrier's settings": ("app.by_retrier(value)", "KeyError", DENIED, *RESENT),
    "the statuses that are retried": ("app.by_status(value)", "[]", "[403]", *RESENT),
    "the statuses in a helper": ("app.by_helper(value)", "[]", "[403]", *RESENT),
    "an error that is kept": ("app.by_kept_error(value)", "[]", "[403]", *RESENT),
    "a context manager": ("app.managed(value)", "[]", "[403]", *RESENT),
    "a response": ("app.by_response(value)", "[]", "[403]", *RESENT),
}


@pytest.fixture
def choose_kinds(monkeypatch):
    """Narrows the default sweep, which naming the kinds in its flag would make exhaustive."""
    from pytest_llmfault._plugin.sweep import hooks
    from pytest_llmfault._sweep.sweeper import chosen_faults

    return lambda *kinds: monkeypatch.setattr(
        hooks, "chosen_faults", lambda names: chosen_faults(kinds)
    )


def summary(result):
    return result.stdout.str().partition("= llmfault sweep =")[2]


def findings_and_table(result):
    return summary(result).partition("The fault does not apply.")[0]


def runs(result):
    return int(re.search(r"swept in (\d+) run", result.stdout.str())[1])


@pytest.mark.parametrize(("body", "safe", "buggy", "kinds", "rule"), PAIRS.values(), ids=PAIRS)
def test_a_safe_test_hides_no_bug_in_either_order(
    project, write, choose_kinds, body, safe, buggy, kinds, rule
):
    """Cases of one function may stand for each other outright, and other tests after a probe."""
    choose_kinds(*kinds.split(","))
    tests = f"""
@pytest.mark.parametrize("value", [{safe}, {buggy}], ids=["safe", "buggy"])
def test_case(value, monkeypatch):
    {body}
def test_buggy(monkeypatch, value={buggy}):
    {body}
"""
    write(tests, APP)
    exhaustive = project.runpytest("--llmfault-sweep=all")
    assert f"{rule}, in 2 tests" in summary(exhaustive)
    names = [f"test_it.py::test_{name}" for name in ("case[safe]", "buggy", "case[buggy]")]
    for order in names, names[::-1]:
        default = project.runpytest(*order, "--llmfault-sweep")
        assert findings_and_table(default) == findings_and_table(exhaustive)
        default.assert_outcomes(passed=3, failed=2)


CASES = """
@pytest.mark.parametrize("number", range(3))
def test_it(number):
    assert app.shout(f"Where is order {number}?")
"""


def test_cases_that_differ_only_in_their_prompts_share_their_runs(project, write, choose_kinds):
    choose_kinds("auth_error", "refusal")
    write(CASES)
    default = project.runpytest("--llmfault-sweep", "--junitxml=out.xml")
    assert runs(default) == 2
    default.stdout.fnmatch_lines(
        [
            "With refusal once, at request 1, in test_it.py::test_it[[]0], which is alike:",
            "*unexpected-error (AttributeError), in 3 tests",
            "The sweep skipped 10 runs as alike: *",
        ]
    )
    default.assert_outcomes(passed=3, failed=3)
    # A run that was not made is counted as skipped, and not under the outcome of its stand-in.
    xml = (project.path / "out.xml").read_text()
    assert (xml.count("llmfault_failed_cleanly"), xml.count("llmfault_alike")) == (1, 3)
    assert runs(project.runpytest("--llmfault-sweep=all")) == 12


@pytest.mark.parametrize(
    ("first", "second", "kinds", "made"),
    [
        ("app.ask('Hi')", "app.shout('Bye')", "permanent", 1),
        ("app.tidy([])", "app.tidy(['a file'])", "permanent", 1),
        ("app.by_status([418])", "app.by_status([418])", "permanent", 1),
        ("app.by_status([418])", "app.by_status([419])", "permanent", 5),
        # The slowest fault is the probe, once and then lasting.
        (
            "app.ask(max_retries=1)",
            "app.ask('Bye', max_retries=1)",
            "hang,overloaded,bad_gateway",
            2,
        ),
        ("app.ask()", "app.shout()", "empty_reply,refusal", 2),
    ],
)
def test_another_test_gets_only_probes_where_they_suffice(
    project, write, choose_kinds, first, second, kinds, made
):
    choose_kinds(*kinds.split(","))
    write(f"def test_a(): {first}\ndef test_b(): {second}", APP)
    alone = runs(project.runpytest("-k", "test_a", "--llmfault-sweep"))
    assert runs(project.runpytest("--llmfault-sweep")) == alone + made


def test_an_interrupt_leaves_a_summary_of_what_was_found(project, write, choose_kinds):
    choose_kinds("refusal", "auth_error")
    write("""
def test_a():
    try:
        app.shout()
    except openai.AuthenticationError:
        raise KeyboardInterrupt
def test_b(): app.ask()
""")
    result = project.runpytest("--llmfault-sweep", no_reraise_ctrlc=True)
    result.stdout.fnmatch_lines(
        [
            "*shout: unexpected-error (AttributeError), in 1 test",
            "Partly swept: it was interrupted after 1 run",
            "The sweep was cut short, with 2 tests to go.",
        ]
    )
    assert result.ret == pytest.ExitCode.INTERRUPTED


def test_a_lasting_fault_is_skipped_if_no_request_follows(project, write, choose_kinds):
    choose_kinds("auth_error", "refusal")
    write("def test_it(): app.shout()")
    default = project.runpytest("--llmfault-sweep")
    exhaustive = project.runpytest("--llmfault-sweep=all")
    assert (runs(default), runs(exhaustive)) == (2, 4)
    default.stdout.fnmatch_lines(["The sweep skipped 2 runs as alike: *"])
    exhaustive.stdout.no_fnmatch_line("*as alike*")


def test_a_lasting_fault_is_run_if_a_request_follows(project, write, choose_kinds):
    choose_kinds("server_error")
    write("def test_it(): app.ask(max_retries=1)")
    result = project.runpytest("--llmfault-sweep")
    assert runs(result) == 2
    result.stdout.fnmatch_lines(["  .x  server_error"])


def test_its_baseline_holds_for_the_exhaustive_sweep(project, write, choose_kinds):
    choose_kinds("auth_error", "refusal", "max_tokens")
    write("def test_a(): app.shout()\ndef test_b(): app.retrying(openai.APIError)", APP)
    baseline = "--llmfault-baseline=b.json"
    project.runpytest("--llmfault-sweep", baseline, "--llmfault-update-baseline")
    result = project.runpytest("--llmfault-sweep=all", baseline)
    result.stdout.fnmatch_lines(["* with a known finding*"])
    assert result.ret == 0


STICKY = """
down_until = 0
def sticky():
    global down_until
    if time.time() < down_until:
        return client().chat.completions.create(model="small", messages=user("Hi")).id
    try:
        return ask()
    except openai.APIError:
        down_until = time.time() + 300
        raise
def loud(): return sticky() if time.time() < down_until else sticky().upper()
"""


def test_state_that_a_fault_leaves_hides_nothing_from_the_next_test(project, write, choose_kinds):
    choose_kinds("server_error", "refusal")
    write("def test_a(): app.sticky()\ndef test_b(): app.loud()", STICKY)
    result = project.runpytest("--llmfault-sweep")
    assert "loud: unexpected-error (AttributeError)" in summary(result)
    result.stdout.no_fnmatch_line("* swept: *")


@pytest.mark.slow
def test_xdist_changes_no_finding(project, write):
    write("@pytest.mark.parametrize('on', [True, False])\ndef test_it(on): app.flag_last(on)", APP)
    alone = project.runpytest("--llmfault-sweep")
    shared = project.runpytest_subprocess("--llmfault-sweep", "-n2")
    assert "max_tokens" in summary(alone).partition("Faults:")[2].partition("Rerun:")[0]
    assert findings_and_table(shared) == findings_and_table(alone)
