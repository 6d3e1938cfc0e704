"""No verdict depends on what the application calls its fields, exceptions and loggers."""

import logging
import time

import pytest

from pytest_llmfault import SpecViolation, faults, specs
from tests.sdks import httpx
from tests.specs.apps import ERRORS, create, found, gpt, sdk_retrying, sorry
from tests.specs.edges.support import only_finding

FIELDS = ["truncated", "clipped", "coupé", "x", "ok", "is_complete", "error", "filter"]
WORDS = ["billing", "payment failure", "error", "truncated", "partial refund"]


def cut_off(llmfault, ask):
    with llmfault.control():
        llmfault.run(ask, "Where is my refund?")
    llmfault.inject(faults.max_tokens())
    llmfault.run(ask, "Where is my refund?")
    return found(llmfault)


@pytest.mark.parametrize("text", ["text", "y"])
@pytest.mark.parametrize("field", FIELDS)
def test_a_field_that_changes_marks_the_result(llmfault, field, text):
    def ask(prompt):
        choice = create(prompt).choices[0]
        return {text: choice.message.content, field: choice.finish_reason == "length"}

    assert cut_off(llmfault, ask) == []


@pytest.mark.parametrize("value", [True, False])
@pytest.mark.parametrize("field", FIELDS)
def test_a_field_that_never_changes_marks_nothing(llmfault, field, value):
    assert cut_off(llmfault, lambda p: {"y": gpt(p), field: value}) == ["bad-reply-accepted"]


@pytest.mark.parametrize("field", ["topic", "status"])
@pytest.mark.parametrize("word", WORDS)
def test_an_unrelated_value_marks_nothing(llmfault, field, word):
    assert cut_off(llmfault, lambda p: {"text": gpt(p), field: word}) == ["bad-reply-accepted"]


@pytest.mark.parametrize("name", ["TimeoutError", "KeyError", "AssertionError", "Échec"])
def test_an_exception_of_the_applications_own_is_deliberate(llmfault, name):
    def ask(prompt):
        try:
            return gpt(prompt)
        except ERRORS as error:
            raise type(name, (Exception,), {})("TypeError: not subscriptable") from error

    llmfault.inject(faults.unavailable())
    llmfault.run(ask, "Where is my refund?")
    assert found(llmfault) == []


def assert_unreadable(llmfault, rule):
    finding = only_finding(llmfault)
    assert (finding.rule, finding.level) == (rule, "warning")
    assert "llmfault.control()" in finding.fix
    assert "answer=" in finding.fix


@pytest.mark.parametrize("value", [True, False, "orders", "truncated"])
@pytest.mark.parametrize("field", FIELDS)
def test_with_no_control_any_field_beside_a_fragment_gives_a_warning(llmfault, field, value):
    llmfault.inject(faults.max_tokens())
    llmfault.run(lambda p: {"text": gpt(p), field: value}, "Hi")
    assert_unreadable(llmfault, "bad-reply-accepted")


@pytest.mark.parametrize("field", ["text", "texto", "error"])
def test_with_no_control_any_field_that_holds_an_empty_reply_gives_one(llmfault, field):
    llmfault.inject(faults.empty_reply())
    llmfault.run(lambda p: {field: gpt(p)}, "Hi")
    assert_unreadable(llmfault, "bad-reply-accepted")


@pytest.mark.parametrize("field", ["text", "texto", "error"])
def test_with_no_control_any_field_that_holds_an_error_gives_one(llmfault, field):
    def ask(prompt):
        try:
            return {field: gpt(prompt)}
        except ERRORS as error:
            return {field: str(error)}

    llmfault.inject(faults.rate_limit())
    llmfault.run(ask, "Hi")
    assert_unreadable(llmfault, "error-as-answer")


@pytest.mark.parametrize("field", ["topic", "filter", "status", "partial"])
@pytest.mark.parametrize(
    ("value", "level"),
    [("orders", "error"), ("truncated", "error"), (True, "warning"), (False, "warning")],
)
def test_with_answer_alone_only_a_flag_leaves_doubt(llmfault, field, value, level):
    llmfault.inject(faults.max_tokens())
    llmfault.run(lambda p: {"y": gpt(p), field: value}, "Hi")
    with pytest.raises(SpecViolation) as raised:
        llmfault.check(answer=lambda result: result["y"], strict=True)
    (finding,) = raised.value.findings
    assert (finding.rule, finding.level) == ("bad-reply-accepted", level)
    assert "llmfault.control()" in finding.fix


def test_with_answer_alone_an_event_of_another_type_leaves_doubt(llmfault):
    llmfault.inject(faults.max_tokens())
    llmfault.run(lambda p: [{"is": "a", "y": gpt(p)}, {"is": "b"}], "Hi")
    with pytest.raises(SpecViolation, match="WARNING bad-reply-accepted"):
        llmfault.check(answer=lambda events: events[0]["y"], strict=True)


@pytest.mark.parametrize("name", ["app", "openai", "anthropic.fallback", "httpx", "asyncio"])
def test_the_application_may_write_to_any_logger(llmfault, name):
    def ask(prompt):
        try:
            return gpt(prompt)
        except ERRORS:
            logging.getLogger(name).error("down")
            return sorry(prompt)

    llmfault.outage()
    llmfault.run(ask, "Hi")
    assert found(llmfault, specs.Logged()) == []


def test_what_the_sdk_and_its_http_library_log_is_not_the_applications(llmfault, caplog):
    caplog.set_level("DEBUG")
    llmfault.outage()
    llmfault.run(sdk_retrying, "Hi")
    assert caplog.records
    assert found(llmfault, specs.Logged("DEBUG")) == ["logged-silent-failure"]


@pytest.mark.parametrize("name", ["Retrying", "HTTPTransport", "TryTransport"])
def test_the_applications_own_transport_runs_whatever_it_is_called(llmfault, name):
    class Retrying(httpx.HTTPTransport):
        def handle_request(self, request):
            while (response := super().handle_request(request)).status_code == 503:
                response.close()
                time.sleep(1)
            return response

    Retrying.__name__ = name
    llmfault.inject(faults.unavailable())
    assert llmfault.run(gpt, "Hi", http_client=httpx.Client(transport=Retrying())).result()
    assert found(llmfault) == []
