"""`verify` and the audit, on an application that has services."""

import contextlib
import functools
import itertools
import time

import httpx
import hypothesis
import openai
import pytest

from pytest_llmfault import LLMFault, NotExercised, SpecViolation, specs
from pytest_llmfault._audit.audit import audit
from pytest_llmfault._audit.text import audit_lines
from pytest_llmfault._specs.defaults.services import service_scenarios
from pytest_llmfault._subjects.functions import Factory
from pytest_llmfault._verify import verify as verifying
from tests.explorer.pasting import reproductions, run_pasted

PAY, SEARCH = "https://pay.internal", "https://search.internal"
QUICK = hypothesis.settings(database=None, derandomize=True, max_examples=5)
ABOUT_MODELS = ["unexpected-error", "bad-reply-accepted"]
client = openai.OpenAI(max_retries=0, timeout=10)


@pytest.fixture(autouse=True)
def only_the_services(monkeypatch):
    monkeypatch.setattr(verifying, "default_scenarios", service_scenarios)


def complete(prompt, **options):
    messages = [{"role": "user", "content": prompt}]
    reply = client.chat.completions.create(model="m", messages=messages, **options)
    return reply.choices[0].message


def post(path, prompt, headers=None):
    for _ in range(2):
        with contextlib.suppress(httpx.TimeoutException):
            return httpx.post(f"{PAY}{path}", json=prompt, headers=headers)
        time.sleep(1)
    return None


def make_shop(llmfault, has_key=False):
    llmfault.service("pay", PAY, reply={})

    def ask(prompt):
        with contextlib.suppress(httpx.HTTPError):
            post("/holds", prompt, {"Idempotency-Key": prompt})
            post("/refunds", prompt, {"Idempotency-Key": prompt} if has_key else None)
        return complete(prompt).content

    yield ask


def verify(llmfault, make_app, *given, **options):
    options.setdefault("ignore", ABOUT_MODELS)
    return llmfault.verify(make_app, *given, settings=QUICK, **options)


def violation(llmfault, make_app, *given, **options):
    with pytest.raises(SpecViolation) as caught:
        verify(llmfault, make_app, *given, **options)
    return [finding.rule for finding in caught.value.findings], caught.value


def test_the_response_of_every_write_is_lost(llmfault):
    rules, error = violation(llmfault, make_shop, specs.Once("service/pay"))
    assert rules == ["once-repeated"]
    assert "POST /refunds is done once" in str(error)
    with pytest.raises(SpecViolation, match="once-repeated"):
        run_pasted(reproductions(error)["once-repeated"])


def test_a_pass_names_the_services(llmfault):
    llmfault.service("idle", SEARCH, reply={})
    make_app = functools.partial(make_shop, has_key=True)
    timeouts = specs.Timeouts(read=5, target="service/pay")
    coverage = verify(llmfault, make_app, specs.Once("service/pay"), timeouts)
    assert coverage.targets == ("openai/m", "service/pay")
    assert "response_lost" in coverage.kinds
    assert "Models: openai/m\nServices: service/pay\n" in str(coverage)
    assert [each[:17] for each in coverage.unchecked] == ["The services idle"]
    with pytest.raises(NotExercised, match="Did you mean 'pay'"):
        verify(llmfault, make_app, specs.Once("service/pey"))


def test_an_assertion_about_a_fake_is_searched(llmfault):
    def make_app():
        paid, tickets = [], itertools.count()

        def bank(request):
            assert request.body not in paid
            paid.append(request.body)

        llmfault.service("pay", PAY, reply=bank)

        def ask(prompt):
            with contextlib.suppress(httpx.HTTPError):
                post("/refunds", next(tickets))
            return complete(prompt).content

        return ask

    rules, error = violation(llmfault, make_app, ignore=[])
    assert "assertion-failed" in rules
    assert "in bank" in str(error)


def test_a_service_behind_a_tool_is_reached(llmfault):
    llmfault.service("pay", PAY, reply={})
    tools = [{"type": "function", "function": {"name": "refund", "parameters": {}}}]

    def ask(prompt):
        message = complete(prompt, tools=tools)
        if message.tool_calls:
            httpx.post(PAY, timeout=None)
        return message.content

    assert violation(llmfault, lambda: ask)[0] == ["no-timeout"]


@pytest.mark.parametrize(("pause", "rules"), [(60, []), (float("inf"), ["no-recovery"])])
def test_a_service_must_be_asked_again(llmfault, pause, rules):
    llmfault.service("search", SEARCH, reply=[])

    def make_app():
        back_at = 0

        def ask(prompt):
            nonlocal back_at
            try:
                if time.time() > back_at:
                    httpx.get(SEARCH, params={"q": prompt}).raise_for_status()
            except httpx.HTTPError:
                back_at = time.time() + pause
            return complete(prompt).content

        return ask

    if rules:
        assert violation(llmfault, make_app)[0] == rules
    else:
        assert verify(llmfault, make_app).warnings == ()


@pytest.mark.slow
def test_a_breaker_and_a_retry_are_explored_on_a_service(llmfault):
    llmfault.service("search", SEARCH, reply=[])

    def make_app():
        failures, opened = 0, 0

        def ask(prompt):
            nonlocal failures, opened
            if failures < 2 or time.time() >= opened + 30:
                try:
                    status = httpx.get(SEARCH, params={"q": prompt}).status_code
                except httpx.TransportError:
                    status = 500
                failures = failures + 1 if status >= 500 or status in (408, 429) else 0
                opened = time.time()
            return complete(prompt).content

        return ask

    target = "service/search"
    retry = specs.Retry(1, target=target)
    assert verify(llmfault, make_app, retry, specs.Breaker(target, fail_max=2, reset_timeout=30))
    wrong = specs.Breaker(target, fail_max=2, reset_timeout=20)
    assert "breaker-probe-missing" in violation(llmfault, make_app, wrong)[0]


@pytest.mark.parametrize("isolate", [False, True])
def test_an_undeclared_host_is_listed_with_its_line(llmfault, isolate):
    index = httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(200)))

    def ask(prompt):
        index.post("https://user:secret@api.vectors.example/v1/search?key=secret")
        return complete(prompt).content

    (unchecked,) = verify(llmfault, lambda: ask, isolate=isolate).unchecked
    assert 'llmfault.service("vectors", "https://api.vectors.example", reply=...)' in unchecked
    assert "POST /v1/search," in unchecked
    assert "secret" not in unchecked


def make_search(llmfault):
    llmfault.service("search", SEARCH, reply=[])
    return lambda prompt: [httpx.get(SEARCH, timeout=None), complete(prompt).content][1]


@pytest.mark.slow
def test_the_audit_shows_what_happens_when_a_service_fails():
    with LLMFault() as llmfault:
        found = audit(llmfault._simulation, Factory(make_search), f"{__name__}:make_search")
    reactions = {each.fault.kind: each for each in found.behaviours[-1].reactions}
    assert reactions["connect_error"].error.name == "ConnectError"
    assert (reactions["unavailable"].outcome, reactions["hang"].outcome) == (
        "a whole reply",
        "nothing",
    )
    assert "When service/search fails" in "\n".join(audit_lines(found, lambda text, *_: text))
    assert "no-timeout" in [case.finding.rule for case in found.cases]
