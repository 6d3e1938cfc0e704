"""Tells which `except`, `finally` or `with` block a frame is in, from the code that it runs."""

import dis
from itertools import islice
from types import CodeType, FrameType
from typing import NamedTuple

from pytest_llmfault._model.code import HandlerKind

_TESTS_OF_A_CLASS = dis.opmap["CHECK_EXC_MATCH"], dis.opmap["CHECK_EG_MATCH"]
_BEGINS_HANDLING = dis.opmap["PUSH_EXC_INFO"]
_CALLS_EXIT = dis.opmap["WITH_EXCEPT_START"]
_DROPS_THE_EXCEPTION = dis.opmap["POP_TOP"]  # A bare `except:` begins with this.
_CLEANING_UP = ("CLEANUP_THROW", "COPY", "END_ASYNC_FOR", "POP_EXCEPT", "RERAISE")
_CLEANS_UP = {opcode for name, opcode in dis.opmap.items() if name in _CLEANING_UP}


class HandlerBlock(NamedTuple):
    kind: HandlerKind
    line: int  # Of a `finally`, which has no code of its own, the first line of its body.
    last_line: int = 0  # of an `except` clause
    body_after: int = 0  # An `except` clause has matched once an instruction beyond this runs.

    @property
    def shows_its_body(self) -> bool:
        """Whether entering it makes a line run. An `except` clause on one line does not."""
        return self.last_line > self.line

    def has_in_its_body(self, frame: FrameType) -> bool:
        is_below = self.line < frame.f_lineno <= self.last_line
        return is_below and _instruction(frame) > self.body_after


def block_starting(frame: FrameType) -> HandlerBlock | None:
    """The `except` clause or the exit of a `with` that the frame's next line begins, if any."""
    code, index = frame.f_code, _instruction(frame)
    opcodes = code.co_code[::2]
    if opcodes[index] == _BEGINS_HANDLING:
        index += 1
    if opcodes[index] == _CALLS_EXIT:
        return HandlerBlock("with", frame.f_lineno)
    if opcodes[index] != _DROPS_THE_EXCEPTION:
        tests = (opcodes.find(opcode, index) for opcode in _TESTS_OF_A_CLASS)
        index = min((test for test in tests if test >= 0), default=-1)
    first, last = _lines_of(code, index)
    return HandlerBlock("except", first, last, index) if first <= frame.f_lineno <= last else None


def is_between_blocks(frame: FrameType) -> bool:
    """Whether the next line is the compiler's own code for passing an exception on."""
    opcode = frame.f_code.co_code[frame.f_lasti]
    return opcode == _BEGINS_HANDLING or opcode in _CLEANS_UP


def _instruction(frame: FrameType) -> int:
    return frame.f_lasti // 2  # Each is an opcode and an argument, of one byte each.


def _lines_of(code: CodeType, index: int) -> tuple[int, int]:
    """The compiler gives the instruction that tests a clause the lines of the whole clause."""
    if index < 0:
        return 0, 0
    first, last, _, _ = next(islice(code.co_positions(), index, None))
    return first or 0, last or 0
