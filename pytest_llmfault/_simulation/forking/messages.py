"""Sends the result of some work, or its exception, from a fork to its parent."""

import pickle
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from pytest_llmfault._model.code import Raised
from pytest_llmfault._provider.exceptions import as_raised
from pytest_llmfault._provider.sites import Sources

__tracebackhide__ = True


class RaisedInFork(Exception):
    """Its message is the traceback that an exception had in a fork.

    It is the cause of the parent's copy of that exception, or replaces one that cannot be copied.
    """

    def __init__(self, text: str, raised: Raised) -> None:
        super().__init__(text)
        self.raised = raised


class _Failure(NamedTuple):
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
        text = "".join(traceback.format_exception(error))
        return pickle.dumps(_Failure(pickled, f"\n{text}", raised_by(error)))


def result_of(message: bytes) -> Any:
    """Returns what the work returned, or raises what it raised."""
    result = pickle.loads(message)
    if not isinstance(result, _Failure):
        return result
    in_fork = RaisedInFork(result.traceback, result.raised)
    try:
        error = pickle.loads(result.pickled)
    except Exception:  # Its class may need keywords, or exist only in the fork.
        raise in_fork from None
    raise error from in_fork


def raised_by(error: BaseException) -> Raised:
    """Describes an exception as it was where it was first raised, which may be in a fork."""
    for candidate in (error, error.__cause__):
        if isinstance(candidate, RaisedInFork):
            return candidate.raised
    return as_raised(error, Sources())
