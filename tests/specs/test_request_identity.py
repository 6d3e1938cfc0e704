"""What makes a second request a retry of the first, and what makes it a new one."""

import time
import uuid
from contextlib import suppress
from datetime import datetime

import pytest

from pytest_llmfault import faults, specs
from tests.sdks import httpx
from tests.specs.apps import ERRORS, found, gpt, user
from tests.specs.edges.support import cases

CRM, TARGET = "https://crm.internal", "service/crm"
RETRIED = ["permanent-retried"]
RECORDS = {
    "names": ["ann", "bob", "cy"],
    "UUIDs": [str(uuid.UUID(int=number)) for number in (1, 2, 3)],
    "phone numbers": ["2025550143", "2025550198", "2025550199"],
    "appointments": ["2031-05-01T10:00", "2031-05-02T10:00", "2031-05-02T10:30"],
}
CLOCKS = {
    "ISO": lambda: datetime.now().isoformat(),
    "seconds": lambda: int(time.time()),
    "a float": time.time,
    "milliseconds": lambda: time.time_ns() // 10**6,
    "nanoseconds": time.time_ns,
}
each_kind_of_record = pytest.mark.parametrize("ids", RECORDS.values(), ids=RECORDS)


@pytest.fixture(autouse=True)
def crm(llmfault):
    llmfault.service("crm", CRM, reply={})


def fresh():
    return str(uuid.uuid4())


def post(**options):
    with suppress(httpx.TransportError):
        return httpx.post(CRM, timeout=5, **options).is_success
    return False


def twice(send, pause=2):
    def call():
        if not send():
            time.sleep(pause)
            send()

    return call


def succeeds(messages, **options):
    with suppress(*ERRORS):
        return gpt(messages, **options)
    return None


def play(llmfault, app, fault, *, control, target=TARGET):
    if control:
        with llmfault.control():
            llmfault.run(app)
    llmfault.inject(fault, target=target)
    llmfault.run(app)


def notifying(ids, pause=0, tries=1):
    def notify():
        for customer in ids:
            any(post(json={"customer": customer}) for _ in range(tries))
            time.sleep(pause)

    return notify


@each_kind_of_record
@pytest.mark.parametrize("control", [False, True])
@pytest.mark.parametrize("pause", [0, 3])
@pytest.mark.parametrize("fault", [faults.bad_request(times=2), faults.rate_limit(retry_after=9)])
def test_the_next_record_is_no_retry(llmfault, ids, control, pause, fault):
    play(llmfault, notifying(ids, pause), fault, control=control)
    assert found(llmfault) == []


@each_kind_of_record
@pytest.mark.parametrize("control", [False, True])
def test_one_record_of_a_batch_is_retried(llmfault, ids, control):
    play(llmfault, notifying(ids, tries=2), faults.bad_request(), control=control)
    assert found(llmfault) == RETRIED


@each_kind_of_record
@pytest.mark.parametrize("pause", [0, 3])
def test_the_next_record_is_no_repeated_write(llmfault, ids, pause):
    play(llmfault, notifying(ids, pause), faults.response_lost(), control=False)
    assert found(llmfault, specs.Once(TARGET)) == []


@each_kind_of_record
def test_records_that_the_caller_names_are_not_taken_for_the_controls_one(llmfault, ids):
    def notify(customers):
        notifying(customers)()

    llmfault.run(notify, ids[:1])
    llmfault.inject(faults.bad_request(), target=TARGET)
    llmfault.run(notify, ids[1:])
    assert found(llmfault) == []


@each_kind_of_record
def test_the_next_record_in_a_system_prompt_is_no_retry(llmfault, ids):
    def greet():
        for customer in ids:
            succeeds([{"role": "system", "content": f"You serve {customer}."}, *user("Say hello")])

    play(llmfault, greet, faults.bad_request(), control=False, target=None)
    assert found(llmfault) == []


@cases(("control", "rules"), {"a control shows it": (True, RETRIED), "unknown": (False, [])})
def test_an_id_that_is_made_for_each_try(llmfault, control, rules):
    app = twice(lambda: post(json={"customer": "ann", "request": fresh()}))
    play(llmfault, app, faults.bad_request(), control=control)
    assert found(llmfault) == rules


@pytest.mark.parametrize("now", CLOCKS.values(), ids=CLOCKS)
@cases(
    ("send", "target"),
    {
        "a body": (lambda now: post(json={"at": now}), TARGET),
        "a query": (lambda now: post(params={"at": now}), TARGET),
        "a header": (lambda now: post(headers={"Sent": str(now)}), TARGET),
        "a prompt": (lambda now: succeeds(f"It is {now}. Hi"), None),
        "a system prompt": (
            lambda now: succeeds([{"role": "system", "content": f"Now: {now}"}, *user("Hi")]),
            None,
        ),
    },
)
def test_the_time_makes_no_new_request(llmfault, now, send, target):
    play(llmfault, twice(lambda: send(now())), faults.auth_error(), control=False, target=target)
    assert found(llmfault) == RETRIED


@pytest.mark.parametrize("control", [False, True])
@pytest.mark.parametrize("fault", [faults.auth_error(), faults.rate_limit(retry_after=30)])
@pytest.mark.parametrize("header", ["Authorization", "Cookie", "X-Vault-Token", "Ausweis"])
def test_a_new_credential_in_any_header_makes_a_new_request(llmfault, header, fault, control):
    play(llmfault, twice(lambda: post(headers={header: fresh()})), fault, control=control)
    assert found(llmfault) == []


def test_a_new_credential_in_the_query_makes_a_new_request(llmfault):
    app = twice(lambda: post(params={"session": fresh()}))
    play(llmfault, app, faults.auth_error(), control=True)
    assert found(llmfault) == []


def test_a_new_credential_for_a_gateway_makes_a_new_request(llmfault):
    app = twice(lambda: succeeds("Hi", default_headers={"Gateway-Token": fresh()}))
    play(llmfault, app, faults.auth_error(), control=False, target=None)
    assert found(llmfault) == []


@pytest.mark.parametrize("header", ["X-Request-Id", "traceparent", "Idempotency-Key"])
def test_the_old_credential_beside_a_new_trace_is_a_retry(llmfault, header):
    app = twice(lambda: post(headers={"Cookie": "session=expired", header: fresh()}))
    play(llmfault, app, faults.auth_error(), control=False)
    assert found(llmfault) == RETRIED


def test_a_new_credential_does_not_cure_a_bad_request(llmfault):
    app = twice(lambda: post(headers={"Cookie": fresh()}))
    play(llmfault, app, faults.bad_request(), control=False)
    assert found(llmfault) == RETRIED


def test_an_upload_is_retried_under_a_new_boundary(llmfault):
    play(llmfault, twice(lambda: post(files={"a": b"\xff"})), faults.auth_error(), control=False)
    assert found(llmfault) == RETRIED


@cases(
    ("detail", "rules"),
    {
        **{name: (now, ["resume-model-step-repeated"]) for name, now in CLOCKS.items()},
        "another record": (fresh, []),
    },
)
def test_a_step_that_is_repeated_after_a_crash(llmfault, detail, rules):
    def ask(prompt):
        plan = gpt([{"role": "system", "content": f"Note: {detail()}"}, *user(prompt)])
        return gpt(plan)

    llmfault.inject(faults.ok(), faults.crash())
    llmfault.run(ask, "Hi")
    llmfault.clock.advance(30)
    llmfault.run(ask, "Hi")
    assert found(llmfault, specs.Resume()) == rules
