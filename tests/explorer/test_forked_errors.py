"""What goes wrong in a fork is told as what it is."""

import os
import pickle

import pytest

from pytest_llmfault import faults
from pytest_llmfault._audit import audit
from pytest_llmfault._cli import main
from pytest_llmfault._model.catalogue import plain_faults
from pytest_llmfault._simulation.forking.messages import RaisedInFork, message_from, result_of

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

APP = """
import openai

def ask(prompt):
    client = openai.OpenAI(max_retries=0, timeout=9)
    messages = [{"role": "user", "content": prompt}]
    return client.chat.completions.create(model="m", messages=messages).choices[0].message.content

def make_app():
    return ask

built = []

def make_once():
    if built:
        raise RuntimeError("registered twice")
    built.append(True)
    return ask
"""


@pytest.fixture
def crash_after_the_survey(project, monkeypatch):
    """Makes our own code fail, and say whether the audit was isolating scenarios by then."""

    def crash(explorer, *_, **__):
        raise ZeroDivisionError(f"a bug of ours, isolated: {explorer.executor.is_isolated}")

    project.makepyfile(forked_app=APP)
    monkeypatch.syspath_prepend(project.path)
    # Its frame must count as ours, as that of a real bug would.
    crash.__code__ = crash.__code__.replace(co_filename=audit.__file__)
    monkeypatch.setattr(audit.searching, "search", crash)


@pytest.mark.usefixtures("crash_after_the_survey")
def test_a_crash_of_ours_is_not_taken_for_leaked_state(capsys):
    assert main(["audit", "forked_app:make_app"]) == 2
    error = capsys.readouterr().err
    assert "ZeroDivisionError: a bug of ours, isolated: False" in error
    assert "in crash" in error
    assert "isolated: True" not in error


@pytest.mark.usefixtures("crash_after_the_survey")
def test_a_factory_that_works_only_once_is_isolated(capsys):
    main(["audit", "forked_app:make_once"])
    assert "isolated: True" in capsys.readouterr().err


def test_an_exception_that_cannot_be_copied_arrives_as_its_traceback():
    class Refused(Exception):
        def __init__(self, *, why):
            super().__init__(f"because {why}")

    def work():
        raise Refused(why="it is down")

    with pytest.raises(RaisedInFork, match=r"(?s)in work.*Refused: because it is down"):
        result_of(message_from(work))


def test_a_factory_can_skip_its_test_from_a_fork(llmfault):
    with pytest.raises(pytest.skip.Exception, match="no database"):
        llmfault.verify(lambda: pytest.skip("no database"), isolate=True)


def test_every_fault_can_leave_a_fork():
    class Local(Exception):
        pass

    of_tools = faults.tool_error(Local), faults.tool_result(lambda: None)
    for fault in (*plain_faults(), *of_tools):
        assert repr(pickle.loads(pickle.dumps(fault))) == repr(fault)
