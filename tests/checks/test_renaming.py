"""No verdict depends on what the application calls its fields and exceptions."""

import pytest

from pytest_llmfault import faults
from tests.checks.apps import ERRORS, create, found, gpt

FIELDS = ["truncated", "clipped", "coupé", "x", "ok", "is_complete", "error"]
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
