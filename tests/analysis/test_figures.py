"""The metrics of small histories, worked out by hand."""

import pytest

from pytest_llmfault import faults
from pytest_llmfault._analysis.metrics import measure
from tests.analysis.histories import CLAUDE, DOWN, call, history, reply, send, table, together, wait

FAIL, OK = send(DOWN), send()
RACE = together(send(takes=1), send(to=CLAUDE, takes=2, actor=1))

# A whole reply costs 10 tokens of input and 4 of output.
FIGURES = table(
    nothing=([], {"calls": 0, "attempts_per_call": None, "p50": None, "retry_rate": 0}),
    retry=(
        [call(FAIL, wait(2), OK), call(OK)],
        {"retry_rate": 0.5, "attempts_per_call": 1.5, "p95": 2, "healthy_p95": 0},
    ),
    fallback=([call(FAIL, send(to=CLAUDE)), call(OK)], {"fallback_rate": 0.5, "retry_rate": 0}),
    nearest_rank=([call(send(takes=n)) for n in (4, 1, 3, 2)], {"p50": 2, "p95": 4, "peak_rps": 1}),
    broken_stream=(
        [call(send(faults.stream_cut(), chunks=1), OK)],
        {"tokens": 26, "wasted_tokens": 12},
    ),
    race=([call(RACE, returns=reply(1))], {"wasted_tokens": 14, "peak_concurrency": 2}),
    tiers=([call(OK), call(FAIL)], {"tiers": {"full": 0.5, "static": 0.5}}),
)


@pytest.mark.parametrize(("events", "expected"), **FIGURES)
def test_figures(events, expected):
    metrics = measure(history(*events))
    assert {name: getattr(metrics, name) for name in expected} == expected
