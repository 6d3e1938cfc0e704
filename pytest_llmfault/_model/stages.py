"""A stage is a place in the code that asks a model, with its callers."""

from pytest_llmfault._model.code import Site
from pytest_llmfault._model.events import Attempt

StageKey = tuple[Site, ...]  # The outermost caller comes first.


def stage_of(attempt: Attempt) -> StageKey:
    """The application's lines on the way to the request, and then those of a library that it calls.

    A library that calls the application, as a graph calls its nodes, may do so by several routes,
    and is left out. So is a line that recursion or a chain of tasks passes again.
    """
    own = [index for index, frame in enumerate(attempt.path) if frame.role == "application"]
    innermost = own[-1] if own else -1
    sites = (
        frame.site
        for index, frame in enumerate(attempt.path)
        if frame.role == "application" or (frame.role == "library" and index > innermost)
    )
    return tuple(dict.fromkeys(sites))
