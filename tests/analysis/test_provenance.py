"""Where a result came from, and which tier that makes it."""

import pytest

from pytest_llmfault import faults
from pytest_llmfault._analysis.tiers import inferred_tier
from tests.analysis.histories import DOWN, analyse, call, numbers, reply, send, table

FAIL, OK, CUT = send(DOWN), send(), send(faults.stream_cut(), chunks=1)
ANSWERED = call(OK, returns=reply(1))

# For the last call: its own attempts in its result, those of other calls, and its tier.
SOURCES = table(
    whole=([ANSWERED], [1], [], "full"),
    after_a_retry=([call(FAIL, OK, returns=reply(2))], [2], [], "full"),
    nested_and_in_capitals=([call(OK, returns={"a": [reply(1).upper()]})], [1], [], "full"),
    rewritten=([call(OK, returns="Something else.")], [], [], "full"),
    fragment=([call(CUT, returns=reply(1, parts=1))], [1], [], "partial"),
    doubled=([call(CUT, OK, returns=reply(1, parts=1) + reply(2))], [1, 2], [], "full"),
    cached=([ANSWERED, call(FAIL, returns=reply(1))], [], [1], "cached"),
    apology=([call(FAIL)], [], [], "static"),
    no_request_for_a_new_prompt=([ANSWERED, call(prompt="new")], [], [], "static"),
    an_apology_for_a_known_prompt=([ANSWERED, call()], [], [], "static"),
    raised=([call(FAIL, raises=RuntimeError())], [], [], "failed"),
)


@pytest.mark.parametrize(("events", "fresh", "reused", "tier"), **SOURCES)
def test_sources_and_tier(events, fresh, reused, tier):
    analysis = analyse(*events)
    *_, served = analysis.provenance
    assert (numbers(served.fresh), numbers(served.reused)) == (fresh, reused)
    assert inferred_tier(served, analysis) == tier


CACHE_HITS = table(
    same_prompt=(call(FAIL, returns=reply(1)), False),
    same_words=(call(FAIL, prompt="  Hi! ", returns=reply(1)), False),
    other_prompt=(call(FAIL, prompt="bye", returns=reply(1)), True),
    other_prompt_and_no_request=(call(prompt="bye", returns=reply(1)), True),
    transcript=(call(send(DOWN, prompt=reply(1) + "bye"), prompt="bye", returns=reply(1)), False),
)


@pytest.mark.parametrize(("second", "is_wrong"), **CACHE_HITS)
def test_an_answer_to_another_prompt(second, is_wrong):
    provenance = analyse(ANSWERED, second).provenance
    source = provenance.answer_to_another_prompt(provenance.by_call[2])
    assert (source and source.number) == (1 if is_wrong else None)
