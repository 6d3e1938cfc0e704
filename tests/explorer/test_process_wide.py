"""A function that borrows what the whole process shares is called once at a time."""

import contextlib
import io

from tests.explorer.pasting import QUICK
from tests.sdks import chat

OTHERS = ["bad-reply-accepted", "unexpected-error"]


def test_calls_that_redirect_the_output_do_not_overlap(llmfault):
    def ask(prompt):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            print(chat(prompt, timeout=9, max_retries=0))
        return output.getvalue()

    result = llmfault.verify(lambda: ask, ignore=OTHERS, settings=QUICK)
    assert "each call replaces sys.stdout" in " ".join(str(result).split())


def test_calls_overlap_if_the_factory_has_redirected_it(llmfault):
    def make_app():
        with contextlib.redirect_stdout(io.StringIO()):
            yield lambda prompt: chat(prompt, timeout=9, max_retries=0)

    result = llmfault.verify(make_app, ignore=OTHERS, settings=QUICK)
    assert "Calls that overlap" not in " ".join(str(result).split())
