"""102 ordinary tests of the desk, each with a cassette of its own."""

import pytest
from desk import Desk

pytestmark = [pytest.mark.vcr, pytest.mark.parametrize("order", range(17))]


@pytest.fixture
def desk():
    return Desk()


def test_answer(desk, order):
    assert "five days" in desk.answer(f"Where is the refund for order {order}?")


def test_classify(desk, order):
    assert desk.classify(f"Order {order} was charged twice. Label it in JSON.") == "billing"


def test_draft(desk, order):
    assert desk.draft(f"Order {order} is late.", ("plain", "subject", "letter")[order % 3])


def test_summarize(desk, order):
    assert "".join(desk.summarize(f"Order {order} is broken.")).endswith("days.")


def test_track(desk, order):
    assert "five days" in desk.track(f"Where is order {order}?")


def test_chat(desk, order):
    assert desk.chat(f"I am asking about order {order}.")
    assert desk.chat("When will it come?")
    assert len(desk.history) == 4
