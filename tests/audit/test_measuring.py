"""How the audit measures: it forces random draws to their ends, and narrows down a limit."""

import random

import pytest

from pytest_llmfault._audit.inference.limits import find_limit
from pytest_llmfault._audit.inference.pins import pin_random


@pytest.fixture(autouse=True)
def _restore_random():
    state = random.getstate()
    yield
    random.setstate(state)


@pytest.mark.parametrize(("pin", "drawn"), [("lowest", 2), ("highest", 7), ("highest floats", 7)])
def test_a_pin_gives_the_end_of_a_range(pin, drawn):
    pin_random(pin)
    random.choice("abc")  # A whole number leaves the floats after it pinned.
    assert [random.uniform(2, 7) for _ in range(300)] == pytest.approx([drawn] * 300)
    assert len(random.sample(range(1000), 5)) == 5  # a draw that rejects still ends


@pytest.mark.parametrize("most", [1, 2, 3, 4, 1000])
def test_whole_numbers_tell_the_two_highest_pins_apart(most):
    pin_random("highest floats")
    assert random.randint(0, most) == 0
    pin_random("highest")
    assert random.randint(0, most) > 0


@pytest.mark.parametrize(
    ("limit", "found"), [(0.5, (0, 1)), (37.5, (37, 38)), (60, (59, 60)), (3600, (3599, 3600))]
)
def test_a_limit_is_found_to_the_second(limit, found):
    assert find_limit(lambda time: time >= limit) == found


@pytest.mark.parametrize("is_past", [False, True])
def test_there_may_be_no_limit(is_past):
    assert find_limit(lambda time: is_past) is None
