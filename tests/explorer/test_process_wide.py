"""A function that borrows what the whole process shares is called once at a time."""

import contextlib
import io

from tests.explorer.pasting import QUICK
from pytest_llmfault import SpecViolation
import pytest
from tests.sdks import chat

OTHERS = ["bad-reply-accepted", "unexpected-error"]


def test_calls_that_redirect_the_output_do_not_overlap(llmfault):
    def ask(prompt):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            print(chat(prompt, timeout=9, max_retries=0))
        return output.getvalue()

    result = llmfault.verify(lambda: ask, ignore=OTHERS, settings=QUICK)
    assert "each call replaces sys.stdout" in " ".join(str(result).split())


def test_calls_that_share_a_variable_still_do(llmfault):
    def make_app():
        shared = {}

        def ask(prompt):
            shared["output"] = io.StringIO()
            print(chat(prompt, timeout=9, max_retries=0), file=shared["output"])
            return shared["output"].getvalue()

        return ask

    with pytest.raises(SpecViolation, match="wrong-answer"):
        llmfault.verify(make_app, ignore=OTHERS, settings=QUICK)
