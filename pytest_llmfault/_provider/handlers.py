"""Records which handlers take each exception, and where the code then sleeps."""

import asyncio
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from traceback import walk_tb
from types import CodeType, FrameType
from typing import Any, cast

from pytest_llmfault._model.code import (
    Frame,
    HandlerKind,
    HandlerOutcome,
    HandlerRun,
    Raised,
    Site,
)
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.owners import Owner
from pytest_llmfault._provider import execution
from pytest_llmfault._provider.blocks import HandlerBlock, block_starting, is_between_blocks
from pytest_llmfault._provider.exceptions import as_kind_of_error
from pytest_llmfault._provider.journal import Journal

RECORDED_ROLES = frozenset({"application", "library", "retrier"})
_NO_FAILURES = (StopIteration, StopAsyncIteration, GeneratorExit)
_MOST_ATTEMPTS_SEARCHED = 64
_EVENT_WAIT = threading.Event.wait.__code__


@dataclass(eq=False)
class _Passage:
    """One exception on its way through the blocks of one frame."""

    error: Raised
    line: int  # where it arrived
    call: int | None
    attempt: int | None
    path: tuple[Frame, ...]  # to the frame
    block: HandlerBlock | None = None  # the latest that it has reached
    # The block's index in the journal, once it is known to have been entered.
    run: int | None = None


@dataclass(eq=False)
class _Activation:
    """A frame that is being followed. Holding the frame itself would keep its locals alive."""

    code: CodeType
    has_sent_a_faulted_request: bool = False
    under_way: list[_Passage] = field(default_factory=list)  # the oldest first
    last_ended: _Passage | None = None


class HandlerLog:
    """Follows each exception through the blocks of the frames that it passes."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._owners = journal.sources.owners
        self._activations: dict[int, _Activation] = {}  # by the id of the frame
        self._faulted: dict[int | None, list[int]] = {}  # the numbers of attempts, by call
        self._last_failure_by_actor: dict[int, int] = {}
        self._indexes: dict[tuple[Any, ...], int] = {}  # of the runs in the journal

    def forget_frames(self) -> None:
        self._activations.clear()

    def is_handling(self, code: CodeType) -> bool:
        """Whether an exception is on its way through a frame of this function."""
        activations = list(self._activations.values())
        return any(each.code is code and each.under_way for each in activations)

    def note_failure(self, attempt: Attempt) -> None:
        """The attempt has met a fault, or has ended in anything but a healthy reply."""
        faulted = self._faulted.setdefault(attempt.call, [])
        if attempt.number in faulted[-_MOST_ATTEMPTS_SEARCHED:]:
            faulted.remove(attempt.number)
        faulted.append(attempt.number)
        self._last_failure_by_actor[_actor_id()] = attempt.number

    def note_request(self, attempt: Attempt, frames: list[tuple[FrameType, Owner]]) -> int:
        """Counts the frames at the end of its path that began after the last faulted request."""
        self._note_repeats(attempt)
        count, has_met_an_old_frame = 0, False
        for frame, owner in frames:
            activation = self._activations.get(id(frame))
            if activation and activation.has_sent_a_faulted_request:
                has_met_an_old_frame = True
            elif not has_met_an_old_frame:
                count += 1
            if attempt.fault and owner.role in RECORDED_ROLES:
                self._activation_of(frame).has_sent_a_faulted_request = True
                execution.follow(frame)
        return count

    def _note_repeats(self, attempt: Attempt) -> None:
        """A handler has asked again if the request comes from its body, or from where it failed."""
        sites = {frame.site for frame in attempt.path}
        for activation in list(self._activations.values()):
            for passage in filter(None, (*activation.under_way, activation.last_ended)):
                if passage.call != attempt.call or passage.run is None or not passage.block:
                    continue
                file, _, function = passage.path[-1].site
                lines = {passage.line, *range(passage.block.line, passage.block.last_line + 1)}
                if passage.attempt:
                    # A task's failure arrives at another line than the one that started the task.
                    failed = (
                        frame.site for frame in self._journal.attempts[passage.attempt - 1].path
                    )
                    lines.update(s.line for s in failed if (s.file, s.function) == (file, function))
                if any(Site(file, line, function) in sites for line in lines):
                    self._set_outcome(passage, "asked again")

    def note_sleep(self, frame: FrameType) -> None:
        """Only the first sleep at each line after each failure is kept."""
        call = self._current_call()
        attempt = next(iter(self._failures_of(call)), None)
        if attempt is None or not self._is_asked_by_recorded_code(frame):
            return
        path = self._journal.sources.current_path()
        if path and path[-1].role != "sdk":
            self._add(path, "sleep", "ended", None, call, attempt.number)

    def met_exception(self, frame: FrameType, error: BaseException) -> None:
        code = frame.f_code
        role = self._owners.of(code.co_filename).role
        if role not in RECORDED_ROLES or not code.co_exceptiontable:
            return
        if issubclass(type(error), _NO_FAILURES):
            return
        call = self._current_call()
        attempt = self._attempt_behind(error, call)
        # A library catches many exceptions that have nothing to do with us.
        if role != "application" and attempt is None and not _may_be_a_deadline(error):
            return
        under_way = self._activation_of(frame).under_way
        if under_way and under_way[-1].error.identity == id(error):
            return  # A handler has raised it again, by its name.
        if path := self._journal.sources.current_path():
            under_way.append(_Passage(as_kind_of_error(error), frame.f_lineno, call, attempt, path))
            execution.follow_lines(frame)

    def reached_line(self, frame: FrameType) -> None:
        activation = self._activations.get(id(frame))
        if activation is None or not activation.under_way:
            return
        *earlier, latest = activation.under_way
        if latest.block and self._stays_in_clause(latest, latest.block, frame):
            return
        block = block_starting(frame)
        if block is None and is_between_blocks(frame):
            return
        is_handling_it = id(sys.exception()) == latest.error.identity
        if block is None and not is_handling_it:
            if latest.block is None:
                return  # The compiler's own handler, as for a comprehension, has come first.
            self._end_block(latest, "ended")
            activation.under_way.pop()
            activation.last_ended = latest
            self.reached_line(frame)  # The line may end an enclosing handler too.
            return
        for passage in earlier:
            # The latest exception has come out of the handler of this one.
            if not (passage.block and passage.block.has_in_its_body(frame)):
                self._end_block(passage, "raised")
                activation.under_way.remove(passage)
        if block or not (latest.block and latest.block.kind == "finally"):
            self._begin_block(latest, block or HandlerBlock("finally", frame.f_lineno))

    def left(self, frame: FrameType, how: execution.FrameExit) -> None:
        if how == "yielded" or not (activation := self._activations.pop(id(frame), None)):
            return
        for passage in activation.under_way:
            if how == "returned":
                self._end_block(passage, "ended")
            else:
                # A clause on one line shows that it was entered only by raising something new.
                has_raised = passage is not activation.under_way[-1]
                self._end_block(passage, "raised", is_entered=has_raised)

    def _stays_in_clause(self, passage: _Passage, block: HandlerBlock, frame: FrameType) -> bool:
        if block.has_in_its_body(frame):
            if passage.run is None:
                self._write(passage, "running")
            return True
        return block.kind == "except" and block.line <= frame.f_lineno <= block.last_line

    def _begin_block(self, passage: _Passage, block: HandlerBlock) -> None:
        if block != passage.block:
            self._end_block(passage, "raised", is_entered=False)
            passage.block, passage.run = block, None
            if block.kind == "finally":
                self._write(passage, "running")

    def _end_block(
        self, passage: _Passage, outcome: HandlerOutcome, *, is_entered: bool = True
    ) -> None:
        if passage.run is not None:
            self._set_outcome(passage, outcome)
        elif passage.block and is_entered and not passage.block.shows_its_body:
            self._write(passage, outcome)
        elif passage.block and passage.block.kind == "except":
            self._write(passage, "not matched")

    def _write(self, passage: _Passage, outcome: HandlerOutcome) -> None:
        assert passage.block
        path = *passage.path[:-1], passage.path[-1].at_line(passage.block.line)
        kind = passage.block.kind
        passage.run = self._add(path, kind, outcome, passage.error, passage.call, passage.attempt)

    def _add(
        self,
        path: tuple[Frame, ...],
        kind: HandlerKind,
        outcome: HandlerOutcome,
        error: Raised | None,
        call: int | None,
        attempt: int | None,
    ) -> int:
        """Returns the run's index. A loop that meets one exception again and again adds one run."""
        runs = self._journal.handlers
        key = path, kind, error and error.name, call, attempt
        if key not in self._indexes:
            run = HandlerRun(path, kind, outcome, error, call, attempt, self._journal.next_order())
            runs.append(run)
            # Another thread may have added a run meanwhile. A listener must not wait for a lock.
            self._indexes[key] = next(i for i in reversed(range(len(runs))) if runs[i] is run)
        return self._indexes[key]

    def _set_outcome(self, passage: _Passage, outcome: HandlerOutcome) -> None:
        assert passage.run is not None
        run = self._journal.handlers[passage.run]
        if run.outcome != "asked again":
            self._journal.handlers[passage.run] = run._replace(outcome=outcome)

    def _activation_of(self, frame: FrameType) -> _Activation:
        activation = self._activations.get(id(frame))
        if activation is None or activation.code is not frame.f_code:
            activation = self._activations[id(frame)] = _Activation(frame.f_code)
        return activation

    def _is_asked_by_recorded_code(self, sleep: FrameType) -> bool:
        """The standard library waits on events too, as when a thread starts. That is no sleep."""
        if sleep.f_code is not _EVENT_WAIT:
            return True
        caller = sleep.f_back
        return bool(caller and self._owners.of(caller.f_code.co_filename).role in RECORDED_ROLES)

    def _current_call(self) -> int | None:
        call = self._journal.call_behind()
        return call.number if call else None

    def _failures_of(self, call: int | None) -> list[Attempt]:
        """The latest of the current thread or task comes first, and then the latest of any."""
        numbers = self._faulted.get(call, [])[-_MOST_ATTEMPTS_SEARCHED:]
        attempts = [self._journal.attempts[number - 1] for number in reversed(numbers)]
        if len(attempts) > 1:
            own = self._last_failure_by_actor.get(_actor_id())
            attempts.sort(key=lambda attempt: attempt.number != own)
        return attempts

    def _attempt_behind(self, error: BaseException, call: int | None) -> int | None:
        """The failed attempt that was sent, or read, from a line of the exception's traceback."""
        attempts = self._failures_of(call)
        if not attempts:
            return None
        lines = {
            (self._owners.of(frame.f_code.co_filename).file, line)
            for frame, line in _lines_passed(error)
        }
        for attempt in attempts:
            if any(frame.site[:2] in lines for frame in (*attempt.path, *attempt.reader_path)):
                return attempt.number
        return None


def _lines_passed(error: BaseException) -> Iterator[tuple[FrameType, int]]:
    """A group's members, as from a `TaskGroup`, have tracebacks of their own."""
    yield from walk_tb(error.__traceback__)
    if issubclass(type(error), BaseExceptionGroup):
        for member in cast(BaseExceptionGroup[BaseException], error).exceptions:
            yield from _lines_passed(member)


def _actor_id() -> int:
    """`Journal.actor` would give a number to a task that never sends a request."""
    loop = asyncio._get_running_loop()
    return id((loop and asyncio.current_task(loop)) or threading.current_thread())


def _may_be_a_deadline(error: BaseException) -> bool:
    return issubclass(type(error), TimeoutError | asyncio.CancelledError)
