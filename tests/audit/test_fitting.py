"""The audit's arithmetic: loaded dice, curves and limits."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_llmfault._audit.inference import curves
from pytest_llmfault._audit.inference.limits import bisecting, find_limit
from pytest_llmfault._audit.prober import pin_random
from pytest_llmfault._specs.backoff import Backoff, wait_range

backoffs = st.builds(
    lambda initial, factor, cap, spread: Backoff(initial, factor=factor, max=cap, **spread),
    st.sampled_from([0.1, 0.25, 1, 2, 5]),
    st.sampled_from([1, 1.5, 2, 3]),
    st.sampled_from([None, 8, 30]),
    st.sampled_from(
        [{}, {"jitter": 1}, {"scale": (0, 1)}, {"scale": (0.5, 1.5)}, {"scale": (1, 1.25)}]
    ),
)


@pytest.mark.parametrize(("end", "drawn"), [("lowest", 2), ("highest", 7)])
def test_loaded_dice_give_the_end_of_a_range(end, drawn):
    state = random.getstate()
    pin_random(end)
    assert [random.uniform(2, 7) for _ in range(300)] == pytest.approx([drawn] * 300)
    assert len(random.sample(range(1000), 5)) == 5  # a draw that rejects still ends
    random.setstate(state)


@given(backoffs, st.integers(1, 8))
def test_a_curve_is_recovered_from_its_waits(backoff, waits):
    ranges = [wait_range(backoff, n) for n in range(waits)]
    found = curves.exact_curve(ranges)
    for n, wanted in enumerate(ranges):
        assert wait_range(found, n) == pytest.approx(wanted, abs=1e-3)


@given(st.lists(st.tuples(st.floats(0, 50), st.floats(0.01, 50)), min_size=1, max_size=6))
def test_an_enclosing_curve_holds_every_wait(spans):
    found = curves.enclosing_curve([(low, low + width) for low, width in spans])
    for n, (low, width) in enumerate(spans):
        least, most = wait_range(found, n)
        assert least - 1e-3 <= low <= low + width <= most + 1e-3


@pytest.mark.parametrize("limit", [0.5, 1, 7, 37.5, 60, 61, 240, 1234, 3600])
def test_a_limit_is_found_whichever_side_it_belongs_to(limit):
    assert find_limit(bisecting(lambda time: time > limit)) == limit
    assert find_limit(bisecting(lambda time: time >= limit)) == limit


def test_there_may_be_no_limit():
    assert find_limit(bisecting(lambda time: False)) is None
