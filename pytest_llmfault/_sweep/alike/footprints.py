"""Records the lines of the user's code that run once a fault has struck."""

import contextlib
import dis
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from pytest_llmfault._provider import execution
from pytest_llmfault._sweep.alike.situations import Place, live_stacks
from pytest_llmfault._sweep.stacks import OwnCode

# Hearing of a line costs many times what running it does, so a long computation is not followed.
_MOST_LINES = 100_000
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>")
_RESUME = dis.opmap["RESUME"]


@dataclass(frozen=True, kw_only=True)
class Footprint:
    # The lines of calls that were under way at the fault, whose variables were set before it.
    in_earlier_calls: frozenset[Place]
    in_later_calls: frozenset[Place]
    of_the_test: frozenset[Place]  # those of `in_earlier_calls` that are the test's or a fixture's
    # One of the application's earlier calls returned, so its caller got a result to work on.
    has_returned: bool
    is_silent_until_next_request: bool
    is_whole: bool  # False if it ends at that request
    # The fault reached each of the application's earlier calls as an exception, and never as a
    # value, such as a response or an item of `gather`. The next two are whole only if so.
    met_only_exceptions: bool
    given_errors: frozenset[tuple[CodeType, str]]  # the parameters that were given an exception
    calling_lines: frozenset[Place]  # Each called a function of the user's itself.


class FootprintRecorder(execution.ExecutionListener):
    needs_every_line = True

    def __init__(self, own: OwnCode, *, follows_past_retry: bool) -> None:
        """What the application does after a retry that it never saw is slow to follow."""
        self._own, self._follows_past_retry = own, follows_past_retry
        self._is_whole = True
        # By the id of the code, which is slow to hash, the line, and whether the call is new.
        self._lines: dict[tuple[int, int, bool], CodeType] = {}
        self._new_frames: set[int] = set()
        self._waiting_frames: set[int] = set()
        self._unharmed_frames: set[int] = set()  # the application's that have met no exception yet
        self._met_only_exceptions = True
        self._given_errors: set[tuple[CodeType, str]] = set()
        self._calling_lines: set[Place] = set()
        self._count = 0
        self._count_at_next_request: int | None = None
        self._has_returned = self._has_started = False

    def start(self) -> None:
        self._has_started = True
        execution.listen(self)
        for stack in live_stacks():
            for frame in stack:
                if self.wants(frame.f_code.co_filename):
                    self._waiting_frames.add(id(frame))
                    if self._own.kind_of(frame.f_code) != "test":
                        self._unharmed_frames.add(id(frame))
                    execution.follow_lines(frame)

    def note_request(self) -> None:
        if self._has_started and self._count_at_next_request is None:
            self._count_at_next_request = self._count
            if self._count == 0 and not self._follows_past_retry:
                self._is_whole = False
                self.stop()

    def stop(self) -> None:
        execution.stop_listening(self)

    def footprint(self) -> Footprint | None:
        """None if the fault never struck, or too much ran after it."""
        if not self._has_started or self._count > _MOST_LINES:
            return None
        places: dict[bool, set[Place]] = {False: set(), True: set()}
        for (_, line, is_new), code in list(self._lines.items()):
            places[is_new].add(Place(code, line))
        earlier = frozenset(places[False])
        return Footprint(
            in_earlier_calls=earlier,
            in_later_calls=frozenset(places[True]),
            of_the_test=frozenset(p for p in earlier if self._own.kind_of(p.code) == "test"),
            has_returned=self._has_returned,
            is_silent_until_next_request=self._count_at_next_request == 0,
            is_whole=self._is_whole,
            met_only_exceptions=self._met_only_exceptions and not self._has_returned,
            given_errors=frozenset(self._given_errors),
            calling_lines=frozenset(self._calling_lines),
        )

    def wants(self, file: str) -> bool:
        return self._own.is_the_users(file)

    def entered(self, frame: FrameType) -> None:
        # The line that holds a comprehension names all that it reads.
        if self._count > _MOST_LINES or frame.f_code.co_name in _COMPREHENSIONS:
            return
        if _is_starting(frame):
            self._new_frames.add(id(frame))
            if self._met_only_exceptions:
                self._note_call(frame)
        elif id(frame) not in self._waiting_frames:
            self.reached_line(frame)  # It resumes in the middle of a line.
            if self._met_only_exceptions:
                self._note_call(frame)
        execution.follow_lines(frame)

    def _note_call(self, frame: FrameType) -> None:
        for name, value in frame.f_locals.items():
            if _holds_an_error(value):
                self._given_errors.add((frame.f_code, name))
        caller = frame.f_back
        while caller and caller.f_globals is vars(contextlib):
            caller = caller.f_back
        if caller and self.wants(caller.f_code.co_filename):
            self._calling_lines.add(Place(caller.f_code, caller.f_lineno))
        while caller and not self.wants(caller.f_code.co_filename):
            caller = caller.f_back
        if caller and id(caller) in self._unharmed_frames:
            # A library on the way to the request is asking, as a retrier asks whether to go on.
            self._met_only_exceptions = False

    def met_exception(self, frame: FrameType, error: BaseException) -> None:
        if not issubclass(type(error), StopIteration | StopAsyncIteration):
            self._unharmed_frames.discard(id(frame))

    def reached_line(self, frame: FrameType) -> None:
        if id(frame) in self._unharmed_frames:
            self._met_only_exceptions = False
        code = frame.f_code
        # Only the first run in a process would run the body of a module that it imports late.
        if code.co_name != "<module>":
            self._count += 1
            self._lines[id(code), frame.f_lineno, id(frame) in self._new_frames] = code

    def left(self, frame: FrameType, how: execution.FrameExit, value: Any) -> None:
        if how == "yielded":
            return
        if how == "returned" and id(frame) in self._waiting_frames:
            self._has_returned |= self._own.kind_of(frame.f_code) != "test"
        for frames in self._new_frames, self._waiting_frames, self._unharmed_frames:
            frames.discard(id(frame))


def _holds_an_error(value: Any) -> bool:
    """Whether a parameter is an exception or its class, or has one among `*args` or `**kwargs`."""
    if type(value) is dict:
        value = tuple(value.values())
    items = value if type(value) is tuple else (value,)
    classes = (item if issubclass(type(item), type) else type(item) for item in items)
    return any(issubclass(each, BaseException) for each in classes)


def _is_starting(frame: FrameType) -> bool:
    """The two low bits of RESUME's argument are zero at a function's start, and only there."""
    instruction, argument = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    return instruction == _RESUME and not argument & 3
