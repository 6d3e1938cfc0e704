"""Plays single scenarios, below the explorer."""

from pytest_llmfault._explorer.executor import Executor
from pytest_llmfault._subjects.functions import as_program
from pytest_llmfault._subjects.program import finish
from pytest_llmfault._subjects.subject import Conditions, Play


def executor_for(llmfault, make_app, kind=Executor):
    return kind(as_program(make_app), Conditions(llmfault._simulation))


def record_of(executor, scenario):
    return finish(executor.observe(Play(scenario))).record
