"""Reports the replies that the user has given, and that no request has got."""

from collections.abc import Iterator
from contextlib import contextmanager

from pytest_llmfault._audit.startup import Unauditable
from pytest_llmfault._simulation.simulation import Simulation
from pytest_llmfault._subjects.subject import Learned


def unused(simulation: Simulation, learned: Learned) -> list[str]:
    replies = simulation.provider.replies
    notes = [
        f"The reply for when = {pattern!r} was never used. No request holds that pattern, unless "
        "an earlier entry matches it too."
        for pattern, _ in replies.rules
        if pattern not in learned.matched_patterns
    ]
    if replies.recorded and not learned.played_a_recording:
        notes.append(
            "The cassette was never used. No request has the model, the tools, the schema and the "
            "fixed text of a recording, unless --reply or a table's entry answers it."
        )
    return notes


@contextmanager
def noted_on_failure(simulation: Simulation, learned: Learned) -> Iterator[None]:
    """An unused reply may be why a healthy call fails."""
    try:
        yield
    except Unauditable as error:
        if learned.calls_async is not None:  # The program has been called.
            for note in unused(simulation, learned):
                error.add_note(note)
        raise
