"""Scenarios that an earlier release saved in Hypothesis's database still load."""

import os

import hypothesis
from hypothesis.database import InMemoryExampleDatabase

from pytest_llmfault import faults
from pytest_llmfault._explorer.saving import Saved
from pytest_llmfault._model.scenarios import Ask, AskTogether, Heal, Inject, Outage, Scenario, Wait
from pytest_llmfault._subjects.functions import Factory

SAVED_BY_0_1_0 = (
    b'[7, [["Outage", {"fault": "faults.rate_limit(retry_after=30)"}, "openai/gpt-4o"], '
    b'["Ask", "Where is my refund?"], ["Wait", 60.1, "openai"], ["Heal", null], '
    b'["Inject", [{"fault": "faults.ok(times=2)"}, {"fault": "faults.stream_cut(after=0)"}], '
    b'null], ["AskTogether", ["a", "b"]]]]'
)


def test_a_scenario_of_the_first_release_loads():
    database = InMemoryExampleDatabase()
    key = "pytest-llmfault", os.environ["PYTEST_CURRENT_TEST"], ["builtins", "dict"]
    database.save(ascii(key).encode(), SAVED_BY_0_1_0)
    settings = hypothesis.settings(database=database, derandomize=False)
    actions = (
        Outage(faults.rate_limit(retry_after=30), "openai/gpt-4o"),
        Ask("Where is my refund?"),
        Wait(60.1, since="openai"),
        Heal(),
        Inject((faults.ok(times=2), faults.stream_cut(after=0))),
        AskTogether(("a", "b")),
    )
    assert Saved(settings, Factory(dict).name).fetch() == [Scenario(actions, seed=7)]
