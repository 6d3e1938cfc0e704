"""What differs between healthy runs is noise, and what does not is no noise, whatever its looks."""

import secrets
import time
import uuid
from contextlib import suppress

import openai
import pytest

from pytest_llmfault import faults, specs
from pytest_llmfault._analysis import Analysis
from pytest_llmfault._harness.harness import simulation_of
from tests.sdks import httpx
from tests.specs.apps import ERRORS, found, gpt, user

CRM = "https://crm.internal"
RECORDS = [str(uuid.UUID(int=number)) for number in (1, 2)]


@pytest.fixture(autouse=True)
def crm(llmfault):
    llmfault.service("crm", CRM, reply={})


def nonce():
    return f"7{secrets.token_hex(5)}"


def post(path="", **options):
    return httpx.post(CRM + path, timeout=5, **options).is_success


def ask(messages):
    with suppress(*ERRORS):
        return gpt(messages)
    return None


def system(text):
    return [{"role": "system", "content": text}, *user("Hi")]


SENDERS = {
    "a body": (lambda id: post(json={"note": "Hi", "ref": id}), "service/crm"),
    "a form": (lambda id: post(data={"note": "Hi", "ref": id}), "service/crm"),
    "a query": (lambda id: post(params={"ref": id}), "service/crm"),
    "a path": (lambda id: post(f"/notes/{id}"), "service/crm"),
    "a prompt": (lambda id: ask(f"Request {id}. Hi"), None),
    "a system prompt": (lambda id: ask(system(f"{id} is this request.")), None),
}
each_sender = pytest.mark.parametrize(("send", "target"), SENDERS.values(), ids=SENDERS)


def twice(send, first, second):
    def call():
        if not send(first()):
            time.sleep(2)
            send(second())

    return call


def play(llmfault, app, fault, target=None):
    with llmfault.control():
        llmfault.run(app)
    llmfault.inject(fault, target=target)
    llmfault.run(app)


@each_sender
def test_a_nonce_does_not_hide_that_a_refused_request_was_resent(llmfault, send, target):
    play(llmfault, twice(send, nonce, nonce), faults.bad_request(), target)
    assert found(llmfault) == ["permanent-retried"]


@each_sender
def test_a_nonce_does_not_hide_that_retry_after_was_ignored(llmfault, send, target):
    play(llmfault, twice(send, nonce, nonce), faults.rate_limit(retry_after=30), target)
    assert found(llmfault) == ["retry-after-ignored"]


@each_sender
@pytest.mark.parametrize("ids", [RECORDS, ["A-10231", "A-10232"]])
@pytest.mark.parametrize("fault", [faults.bad_request(), faults.rate_limit(retry_after=30)])
def test_an_id_that_the_control_sends_too_names_a_record(llmfault, send, target, ids, fault):
    play(llmfault, twice(send, lambda: ids[0], lambda: ids[1]), fault, target)
    assert found(llmfault) == []


@each_sender
def test_an_id_that_an_earlier_call_sent_too_names_a_record(llmfault, send, target):
    app = twice(send, lambda: RECORDS[0], lambda: RECORDS[1])
    llmfault.run(app)
    llmfault.inject(faults.bad_request(), target=target)
    llmfault.run(app)
    assert found(llmfault) == []


@each_sender
@pytest.mark.parametrize("fault", [faults.bad_request(), faults.rate_limit(retry_after=30)])
def test_records_whose_ids_are_made_in_each_run_are_a_batch(llmfault, send, target, fault):
    def create_two():
        for _ in range(2):
            send(nonce())
            time.sleep(2)

    play(llmfault, create_two, fault, target)
    assert found(llmfault) == []


@pytest.mark.parametrize(
    ("first", "second", "rules"),
    [(nonce, nonce, ["once-repeated"]), (lambda: RECORDS[0], lambda: RECORDS[1], [])],
    ids=["a nonce", "the next record"],
)
def test_a_write_after_one_whose_response_was_lost(llmfault, first, second, rules):
    def send(id):
        with suppress(httpx.TransportError):
            return post(json={"ref": id})
        return False

    play(llmfault, twice(send, first, second), faults.response_lost(), "service/crm")
    assert found(llmfault, specs.Once("service/crm")) == rules


def test_a_word_that_is_picked_by_chance_changes_the_request(llmfault):
    tones = iter(["formal", "casual", "playful"])
    app = twice(lambda tone: ask(f"Be {tone}. Hi"), tones.__next__, tones.__next__)
    play(llmfault, app, faults.content_filter())
    assert found(llmfault) == []


def test_a_new_token_in_the_query_is_a_new_credential(llmfault):
    send, target = SENDERS["a query"]
    play(llmfault, twice(send, nonce, nonce), faults.auth_error(), target)
    assert found(llmfault) == []


def test_a_reply_is_no_noise_although_a_nonce_changes_its_markers(llmfault):
    def draft_and_check():
        return gpt(f"Check {gpt(f'Request {nonce()}. Hi')}")

    play(llmfault, draft_and_check, faults.latency(1))
    record = simulation_of(llmfault).provider.record()
    first, second = (attempt.request.messages[0].content for attempt in record.attempts)
    noise = Analysis(record).noise
    assert noise.removed_from(first) == "Request . Hi"
    assert noise.removed_from(second) == second


@pytest.mark.parametrize(("order", "is_noise"), [("A-10231", True), ("A-10232", False)])
def test_the_arguments_of_a_tool(llmfault, order, is_noise):
    @llmfault.tool
    def refund(order, ref):
        return "done"

    def app():
        try:
            refund("A-10231", nonce())
        except Exception:
            refund(order, nonce())
        return gpt("Hi")

    play(llmfault, app, faults.tool_error(), "tool/refund")
    record = simulation_of(llmfault).provider.record()
    assert Analysis(record).noise.is_only_difference(*record.tool_runs) is is_noise


@pytest.mark.parametrize(("field", "is_retry"), [("metadata", True), ("logit_bias", False)])
def test_a_label_for_the_provider_makes_no_new_request(llmfault, field, is_retry):
    client = openai.OpenAI(max_retries=0, timeout=9)

    def call():
        for number in ("1", "2"):
            with suppress(*ERRORS):
                options = {field: {"try": number}}
                return client.chat.completions.create(model="m", messages=user("Hi"), **options)
        return None

    llmfault.inject(faults.auth_error())
    llmfault.run(call)
    assert ("permanent-retried" in found(llmfault)) == is_retry


@pytest.mark.parametrize(("is_marked", "rules"), [(False, {"bad-reply-accepted"}), (True, set())])
def test_a_uuid_object_beside_a_fragment_is_no_mark(llmfault, is_marked, rules):
    def call(flag):
        return {"text": ask("Hi"), "id": uuid.uuid4(), "flag": flag()}

    with llmfault.control():
        llmfault.run(call, lambda: False)
    llmfault.inject(faults.max_tokens())
    llmfault.run(call, lambda: is_marked)
    assert set(found(llmfault)) == rules
