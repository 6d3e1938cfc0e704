"""Which arguments are the prompt is read from the requests, and never from their length."""

import pytest

from pytest_llmfault._analysis.inputs import split_inputs
from tests.specs.apps import gpt

DOCUMENT = "Refunds are paid within five working days of the return of the parcel."


def inputs_of(llmfault, ask, *calls):
    made = [llmfault.run(ask, *arguments) for arguments in calls]
    return list(split_inputs(made, ()).values())


def test_a_long_document_that_shares_the_turn_is_not_the_prompt(llmfault):
    def ask(document, question):
        return gpt(f"{document}\nQuestion: {question}")

    first, second = inputs_of(llmfault, ask, (DOCUMENT, "When?"), (DOCUMENT, "How?"))
    assert (first.prompt, second.prompt) == ("When?", "How?")
    assert first.session == second.session == (DOCUMENT,)


def test_a_prompt_in_two_parts(llmfault):
    def ask(session, subject, body):
        return gpt(f"Subject: {subject}\nBody: {body}")

    first, _ = inputs_of(llmfault, ask, ("ann", "Late", "Where is it?"), ("ann", "Wet", "Why?"))
    assert first == ("Late Where is it?", "late body where is it", ("ann",))


@pytest.mark.parametrize(("sends", "prompt"), [(True, "How?"), (False, "")])
def test_a_call_that_sent_nothing_is_read_like_one_that_did(llmfault, sends, prompt):
    def ask(session, question):
        return gpt(question) if sends and question == "When?" else "From the cache."

    _, second = inputs_of(llmfault, ask, (DOCUMENT, "When?"), (DOCUMENT, "How?"))
    assert second.prompt == prompt
