import os
import subprocess
import sys
import time
import uuid
from functools import partial
from pathlib import Path

import pytest
from hypothesis import settings

pytest.importorskip("langgraph")

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver

from fixtures.tool_agents import buggy_graph, hardened_graph
from fixtures.tool_agents.shop import SPECS, Shop, clerk
from pytest_llmfault import ToolCall, faults, specs
from tests.specs.agents.points import (
    BUDGET,
    DEGRADATION,
    TOOLS,
    broken_by,
    crash_and_resume,
    every_crash,
    every_point,
    watched_shop,
)
from tests.specs.apps import found


@every_point
def test_the_hardened_graph_passes(llmfault, spec, scripts, rules):
    assert broken_by(llmfault, hardened_graph.Agent, spec, scripts) == set()


@every_point
def test_the_buggy_graph_is_caught(llmfault, spec, scripts, rules):
    assert broken_by(llmfault, buggy_graph.Agent, spec, scripts) == rules


def test_a_graph_that_stops_early_is_the_partial_tier(llmfault):
    _, tools = watched_shop(llmfault)
    llmfault.outage("tool_loop")
    assert llmfault.run(hardened_graph.Agent(tools).ask, "Refund A17").result().tier == "partial"
    assert found(llmfault, BUDGET, DEGRADATION) == []


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def saved(request, tmp_path):
    if request.param == "memory":
        yield InMemorySaver()
    elif request.param == "sqlite":
        with SqliteSaver.from_conn_string(str(tmp_path / "saved.db")) as saver:
            yield saver
    else:
        with PostgresSaver.from_conn_string(request.getfixturevalue("postgres")) as saver:
            yield saver


@pytest.fixture(scope="session")
def postgres():
    url = os.environ.get("LLMFAULT_TEST_POSTGRES")
    if not url:
        reason = "needs a PostgreSQL: set LLMFAULT_TEST_POSTGRES to its URL, as .ci/services does"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with PostgresSaver.from_conn_string(url) as saver:
        # xdist's workers take turns. One that waited in a query would block the index builds.
        while not saver.conn.execute("SELECT pg_try_advisory_lock(1) AS won").fetchone()["won"]:
            time.sleep(0.1)
        saver.setup()
    return url


@every_crash
def test_the_hardened_graph_resumes(saved, llmfault, target, passed, after):
    point = target, passed, after
    shop, rules = crash_and_resume(llmfault, hardened_graph.Agent, saved, *point, uuid.uuid4().hex)
    assert rules == set()
    assert len(shop.refunds) <= 1
    assert found(llmfault, TOOLS) == []


def test_the_buggy_graph_starts_again(saved, llmfault):
    shop, rules = crash_and_resume(llmfault, buggy_graph.Agent, saved, "openai", 2, False)
    assert rules == {"resume-model-step-repeated", "resume-tool-step-repeated"}
    assert len(shop.refunds) == 2


def test_a_parallel_tool_that_finished_is_not_run_again(llmfault):
    _, tools = watched_shop(llmfault)
    llmfault.reply([ToolCall("find_order", {"order": order}) for order in "AB"], "Done.")
    llmfault.inject("ok", "crash", target="tool")
    agent = hardened_graph.Agent(tools)
    for _ in range(2):
        llmfault.run(agent.ask, "Find both", "ticket 1")
    assert len(llmfault.history.tool_calls) == 3
    assert found(llmfault, specs.Resume()) == []


def test_saving_on_the_way_out_survives_a_crash(llmfault, tmp_path):
    agent = partial(hardened_graph.Agent, durability="exit")
    with SqliteSaver.from_conn_string(str(tmp_path / "saved.db")) as saved:
        assert crash_and_resume(llmfault, agent, saved, "openai", 2, False)[1] == set()


@pytest.mark.slow
@pytest.mark.parametrize(("durability", "refunds"), [("sync", "[]"), ("exit", "[('A17', 500)]")])
def test_but_not_a_kill(llmfault, tmp_path, durability, refunds):
    llmfault.reply(clerk)
    llmfault.inject(faults.ok(times=2), faults.hang())
    offline = "import runpy, tests.offline as o; o.block_network();"
    offline += "runpy.run_module('fixtures.tool_agents.worker', run_name='__main__')"
    command = [sys.executable, "-c", offline, tmp_path / "saved.db", durability]
    with llmfault.serve() as served:
        options = {"env": os.environ | served.env, "cwd": Path(__file__).parents[2]}
        with subprocess.Popen(command, **options) as worker:
            while len(llmfault.history.attempts) < 3 and worker.poll() is None:
                time.sleep(0.05)
            worker.kill()
        assert subprocess.check_output(command, text=True, **options).strip() == refunds


@pytest.mark.slow
def test_verify_passes_the_hardened_graph(llmfault):
    def make_app():
        return hardened_graph.Agent([llmfault.tool(tool) for tool in Shop().tools]).ask

    llmfault.reply(clerk)
    llmfault.verify(make_app, *SPECS, settings=settings(max_examples=10, database=None))
