"""Which reply each run of a tool serves, and which runs are retries."""

import pytest

from pytest_llmfault import ToolCall, faults
from pytest_llmfault._analysis.tools import agent_runs, early_stop
from tests.analysis.histories import analyse, call, numbers, run_tool, send, table


def asking_for(*queries):
    return send(tool_calls=tuple(ToolCall("search", {"q": q}, id=f"id-{q}") for q in queries))


A, B = run_tool("search", q="a"), run_tool("search", q="b")
A_FAILS = run_tool("search", faults.tool_error(), q="a")

# Each series is the attempt that asked, and the runs of one try with its retries.
SERIES = table(
    one=([asking_for("a"), A], [(1, [1])]),
    retried=([asking_for("a"), A_FAILS, A], [(1, [1, 2])]),
    repeated_after_a_success=([asking_for("a"), A, A], [(1, [1]), (1, [2])]),
    interleaved=([asking_for("a", "b"), A_FAILS, B, A], [(1, [1, 3]), (1, [2])]),
    asked_for_again=([asking_for("a"), A_FAILS, asking_for("a"), A], [(1, [1]), (2, [2])]),
    two_agents=([asking_for("a"), asking_for("b"), A, B], [(1, [1]), (2, [2])]),
    unasked=([A_FAILS, A, send()], [(None, [1, 2])]),
    unasked_at_each_turn=([A_FAILS, send(), A], [(None, [1]), (None, [2])]),
)


@pytest.mark.parametrize(("events", "expected"), **SERIES)
def test_series(events, expected):
    (episode,) = agent_runs(analyse(call(*events)))
    assert [
        (use.turn and use.turn.number, numbers(runs)) for use, runs in episode.series
    ] == expected


EPISODES = table(
    crashed=(faults.crash(), [[1, 2], [3]]),
    failed=(faults.tool_error(), [[1], [2], [3]]),
)


@pytest.mark.parametrize(("fault", "expected"), **EPISODES)
def test_only_the_call_after_a_crash_resumes(fault, expected):
    analysis = analyse(call(run_tool("search", fault), raises=RuntimeError()), call(A), call(A))
    assert [numbers(episode.calls) for episode in agent_runs(analysis)] == expected


STOPS = table(
    gave_up=([A_FAILS], "after search(q='a') failed"),
    retried=([A_FAILS, A], None),
    told_the_model=([A_FAILS, send()], None),
)


@pytest.mark.parametrize(("events", "expected"), **STOPS)
def test_early_stops(events, expected):
    analysis = analyse(call(asking_for("a"), *events))
    assert early_stop(analysis.provenance.by_call[1], analysis) == expected
