"""Works out what a search has reached, from its histories and the application's source."""

from pytest_llmfault._explorer.reach.tally import ReachTally

__all__ = ["ReachTally"]
