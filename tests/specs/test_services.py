"""The default rules and the specs, on services."""

import contextlib
import itertools
import time
import uuid

import httpx
import openai
import pybreaker
import pytest
from hypothesis import find, settings

from pytest_llmfault import NotExercised, SpecViolation, faults, specs, strategies

PAY = "https://pay.internal"
TARGET = "service/pay"


@pytest.fixture(autouse=True)
def bank(llmfault):
    llmfault.service("pay", PAY, reply={"paid": True})


def broken(llmfault, *given):
    try:
        return {finding.rule for finding in llmfault.check(*given, strict=True)}
    except SpecViolation as violation:
        return {finding.rule for finding in violation.findings}


def pay(options=dict, *, tries=3, wait=1, timeout=5):
    for _ in range(tries):
        with contextlib.suppress(httpx.HTTPError):
            return httpx.post(PAY, timeout=timeout, **options()).raise_for_status().json()
        time.sleep(wait)
    return None


def fresh():
    return str(uuid.uuid4())


@pytest.mark.parametrize(
    ("options", "key", "observed"),
    [
        (lambda: {"json": {"order": 7}}, "Idempotency-Key", "with no Idempotency-Key"),
        (lambda: {"headers": {"idempotency-key": fresh()}}, "Idempotency-Key", "under another"),
        (lambda: {"json": {"token": fresh()[:6]}}, "token", "under another token"),
        (lambda: {"json": {"at": time.time()}}, "Idempotency-Key", "with no"),
        (lambda: {"headers": {"Idempotency-Key": "k"}}, "X-Request-Id", "with no X-Request-Id"),
    ],
)
def test_once_finds_a_repeat(llmfault, options, key, observed):
    llmfault.inject("response_lost", target=TARGET)
    llmfault.run(pay, options)
    with pytest.raises(SpecViolation) as caught:
        llmfault.check(specs.Once(TARGET, key=key))
    (finding,) = caught.value.findings
    assert finding.rule == "once-repeated"
    assert observed in finding.observed
    assert "pay POST / -> response_lost, timed out after 5 s  (its work" in str(caught.value)


@pytest.mark.parametrize(
    ("fault", "app"),
    [
        ("response_lost", lambda: pay(lambda: {"headers": {"Idempotency-Key": "k"}})),
        ("response_lost", lambda: pay(lambda: {"json": {"Idempotency-Key": "k", "n": fresh()}})),
        ("response_lost", lambda: pay(tries=1)),
        ("response_lost", lambda: [pay(lambda: {"json": fresh()}, tries=1, wait=0) for _ in "ab"]),
        ("response_lost", lambda: [pay(lambda o=o: {"json": o}, tries=1) for o in "ab"]),
        ("connect_error", pay),
        ("unavailable", pay),
    ],
    ids=["header", "field", "no retry", "two ids", "two orders", "never sent", "turned away"],
)
def test_once_allows(llmfault, fault, app):
    llmfault.inject(fault, target=TARGET)
    llmfault.run(app)
    llmfault.run(app)
    assert broken(llmfault, specs.Once(TARGET)) == set()


def test_once_needs_a_fault_and_a_declared_service(llmfault):
    llmfault.run(pay)
    with pytest.raises(NotExercised, match="response_lost"):
        llmfault.check(specs.Once(TARGET))
    with pytest.raises(NotExercised, match="Did you mean 'pay'"):
        llmfault.check(specs.Once("service/pey"))
    with pytest.raises(ValueError, match="must name a service"):
        specs.Once("pay")
    with pytest.raises(ValueError, match="judges models"):
        llmfault.check(specs.Fallback("openai", TARGET))


@pytest.mark.parametrize(
    ("fault", "options", "rules"),
    [
        (faults.unavailable(), {}, set()),
        (faults.hang(), {"timeout": None}, {"no-timeout"}),
        (faults.rate_limit(retry_after=30), {}, {"retry-after-ignored"}),
        (faults.bad_request(), {}, {"permanent-retried"}),
        (faults.unavailable(times=20), {"tries": 15}, {"retry-storm"}),
        (faults.unavailable(), {"wait": 0}, {"no-backoff"}),
    ],
)
def test_the_default_rules_apply(llmfault, fault, options, rules):
    llmfault.inject(fault, target=TARGET)
    llmfault.run(pay, **options)
    llmfault.heal()
    assert broken(llmfault) == rules


def test_an_open_response_is_a_leak(llmfault):
    client = httpx.Client()
    llmfault.run(lambda: client.send(client.build_request("GET", PAY), stream=True).status_code)
    assert broken(llmfault) == {"stream-leaked"}


@pytest.mark.parametrize(
    ("spec", "rules"),
    [
        (specs.Retry(3, backoff=specs.Backoff(initial=1, factor=1), target=TARGET), set()),
        (specs.Retry(2, target=TARGET), {"retry-too-many-attempts"}),
        (specs.Retry(4, target="service"), {"retry-too-few-attempts"}),
        (specs.Timeouts(read=5, target=TARGET), set()),
        (specs.Timeouts(read=2, target=TARGET), {"timeouts-read-exceeded"}),
    ],
)
def test_retry_and_timeouts_take_a_service(llmfault, spec, rules):
    llmfault.outage("hang", target=TARGET)
    llmfault.run(pay, lambda: {"json": {"at": time.time()}})
    assert broken(llmfault, spec) == rules


@pytest.mark.parametrize("spec", [specs.Retry(2), specs.Timeouts(read=2)])
def test_a_spec_without_a_target_judges_models_only(llmfault, spec):
    llmfault.outage("hang", target=TARGET)
    llmfault.run(pay)
    with pytest.raises(NotExercised):
        llmfault.check(spec)


@pytest.mark.parametrize(("fail_max", "rules"), [(2, set()), (3, {"breaker-opened-early"})])
@pytest.mark.current_sdks
def test_breaker_takes_a_service(llmfault, fail_max, rules):
    get = pybreaker.CircuitBreaker(2, 30)(lambda q: httpx.get(PAY, params=q).raise_for_status())
    client = openai.OpenAI()

    def ask(prompt):
        with contextlib.suppress(httpx.HTTPError, pybreaker.CircuitBreakerError):
            get({"q": prompt})
        return client.responses.create(model="gpt-4o", input=prompt).output_text

    llmfault.outage(target=TARGET)
    for number in range(4):
        llmfault.run(ask, f"Question {number}")
    llmfault.heal()
    llmfault.clock.advance(31)
    llmfault.run(ask, "Another question")
    assert broken(llmfault, specs.Breaker(TARGET, fail_max=fail_max, reset_timeout=30)) == rules


@pytest.mark.slow
def test_plans_give_a_service_its_own_faults():
    def kinds(targets):
        all_series = strategies.plans(targets=targets)._llmfault_burst_series
        return {series[0].scripts[0].faults[0].kind for series in all_series}

    assert kinds([TARGET]) - kinds(None) == {"response_lost"}
    assert "max_tokens" not in kinds([TARGET])

    def loses(plan):
        drawn = itertools.chain.from_iterable(script.faults for script in plan.scripts)
        return faults.response_lost() in drawn

    many = settings(max_examples=5000, database=None)
    assert find(strategies.plans(targets=TARGET), loses, settings=many).scripts[0].target == TARGET
