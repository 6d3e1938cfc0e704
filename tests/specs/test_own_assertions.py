"""An `assert` in the function that is run is the test's, whatever that function is called.

PYTEST_DONT_REWRITE, since a rewritten `assert` would be known as the test's anyway.
"""

from functools import partial, wraps

import pytest

from tests.specs.apps import found, gpt
from tests.specs.edges.support import cases


def ask(prompt):
    assert gpt(prompt)


def run(prompt):
    assert gpt(prompt)


class Agent:
    def __call__(self, prompt):
        assert gpt(prompt)

    def begin(self, prompt):
        assert gpt(prompt)


def decorated(function):
    return wraps(function)(lambda prompt: function(prompt))


def through_a_helper(prompt):
    ask(prompt)


@cases(
    "app",
    {
        "a function": ask,
        "one named as a function of the harness": run,
        "a method": Agent().begin,
        "an object": Agent(),
        "a partial": partial(ask),
        "beneath a decorator": decorated(ask),
    },
)
def test_it_is_reported(llmfault, app):
    llmfault.inject("empty_reply")
    llmfault.run(app, "Hi")
    assert found(llmfault) == ["assertion-failed"]


@pytest.mark.parametrize("app", [through_a_helper, decorated(through_a_helper)])
def test_deeper_in_the_application_it_may_reject_a_bad_reply(llmfault, app):
    llmfault.inject("empty_reply")
    llmfault.run(app, "Hi")
    assert found(llmfault) == []
