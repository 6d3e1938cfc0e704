"""Keeps the exceptions that pass through the application, including those that it catches."""

from dataclasses import replace
from types import FrameType

from pytest_llmfault._model.code import Raised, SeenError
from pytest_llmfault._provider.exceptions import as_raised
from pytest_llmfault._provider.journal import Journal

_NO_FAILURES = (StopIteration, StopAsyncIteration, GeneratorExit)
_MOST_KEPT = 200


def note_error(journal: Journal, frame: FrameType, error: BaseException) -> None:
    """Libraries catch much that is no failure, so only those behind the last request count."""
    if issubclass(type(error), _NO_FAILURES):
        return
    sources, code = journal.sources, frame.f_code
    owner = sources.owners.of(code.co_filename)
    last = journal.attempts[-1] if journal.attempts else None
    senders = ((each.site.file, each.first_line) for each in (last.path if last else ()))
    if not owner.is_the_users and (owner.file, code.co_firstlineno) not in senders:
        return
    raised = as_raised(error, sources)
    raised.release()
    if raised.site is None and owner.is_the_users:  # The traceback may not have this frame yet.
        raised = replace(raised, site=sources.site_of(frame))
    seen = SeenError(raised, last.number if last else None)
    # An exception is heard of in each frame that it passes, and may be wrapped on the way.
    # An exit is no wrapper, and leaves the exception that led to it in the log.
    for index, earlier in enumerate(journal.errors):
        if raised.is_a(Exception) and _origin_of(earlier.raised) == _origin_of(raised):
            seen = seen._replace(after_attempt=journal.errors.pop(index).after_attempt)
            break
    journal.errors.append(seen)
    del journal.errors[:-_MOST_KEPT]


def _origin_of(raised: Raised) -> tuple[int, str, str]:
    first = raised.deepest or raised
    return first.identity, first.name, first.message
