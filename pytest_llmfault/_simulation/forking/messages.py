"""Sends the result of some work, or its exception, from a fork to its parent."""

import pickle
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from pytest_llmfault._model.code import Raised
from pytest_llmfault._provider.exceptions import as_raised
from pytest_llmfault._provider.sites import Sources
from pytest_llmfault._simulation.forking.children import ChildLost

__tracebackhide__ = True


class RaisedInFork(Exception):
    """Its message is the traceback that an exception had in a fork.

    It is the cause of the parent's copy of that exception, or replaces one that cannot be copied.
    """

    def __init__(self, text: str, raised: Raised) -> None:
        super().__init__(text)
        self.raised = raised


class _ForkFailure(NamedTuple):
    pickled: bytes  # It is empty if the exception cannot be pickled.
    traceback: str
    raised: Raised


def message_from(work: Callable[[], object]) -> bytes:
    """Does the work, which must return plain data."""
    try:
        return pickle.dumps(work(), pickle.HIGHEST_PROTOCOL)
    except BaseException as error:
        pickled = b""
        with suppress(Exception):
            pickled = pickle.dumps(error)
        raised = raised_by(error)
        return pickle.dumps(_ForkFailure(pickled, _traceback_text(error, raised), raised))


def _traceback_text(error: BaseException, raised: Raised) -> str:
    """It begins at the user's own code. An error of ours has none, and is shown whole."""
    start = error.__traceback__
    own_files = {frame.site.file for frame in raised.path if frame.role == "application"}
    while start and start.tb_frame.f_code.co_filename not in own_files:
        start = start.tb_next
    lines = traceback.format_exception(type(error), error, start or error.__traceback__)
    return "".join(["\n", *lines]).rstrip()


def result_of(message: bytes | ChildLost) -> Any:
    """Returns what the work returned, or raises what it raised."""
    if isinstance(message, ChildLost):
        raise message
    result = pickle.loads(message)
    if not isinstance(result, _ForkFailure):
        return result
    in_fork = RaisedInFork(result.traceback, result.raised)
    if (error := _copy_of(result)) is not None:
        raise error from in_fork
    raise in_fork


def _copy_of(failure: _ForkFailure) -> BaseException | None:
    """None if the exception's class needs keywords, or exists only in the fork."""
    with suppress(Exception):
        unpickled: BaseException = pickle.loads(failure.pickled)
        return unpickled
    # pickle cannot find some classes by their name, such as those of pytest's skip and fail.
    waiting = [BaseException]
    while waiting:
        kind = waiting.pop()
        if f"{kind.__module__}.{kind.__qualname__}" == failure.raised.classes[0]:
            with suppress(Exception):
                return kind(failure.raised.message)
        waiting += kind.__subclasses__()
    return None


def raised_by(error: BaseException) -> Raised:
    """Describes an exception as it was where it was first raised, which may be in a fork."""
    for candidate in (error, error.__cause__):
        if isinstance(candidate, RaisedInFork):
            return candidate.raised
    return as_raised(error, Sources())
