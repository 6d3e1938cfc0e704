"""Records which lines run, so that an explorer can tell two paths through the code apart."""

from types import CodeType, FrameType

from pytest_llmfault._model.owners import Owners

# Hearing of a line costs many times what running it does. After so many lines in a row that have
# run before, the function in hand is taken for a busy loop, and is left alone.
_MOST_REPEATS = 2000


class LineLog:
    def __init__(self, owners: Owners, lines: set[tuple[str, int]]) -> None:
        self._owners, self._lines = owners, lines
        self._repeats = 0
        self._busy: dict[int, CodeType] = {}  # by id, since hashing a code object is slow

    def wants(self, code: CodeType) -> bool:
        """Whether a call of this function is to be followed from its start."""
        is_own = self._owners.of(code.co_filename).role == "application"
        return is_own and id(code) not in self._busy and not _runs_on_import(code)

    def note_request_from(self, code: CodeType) -> None:
        """What the function does with the reply matters, however busy it has been."""
        self._repeats = 0
        self._busy.pop(id(code), None)

    def note(self, frame: FrameType) -> bool:
        """Returns whether the frame's further lines are wanted."""
        code = frame.f_code
        line = self._owners.of(code.co_filename).file, frame.f_lineno
        if line not in self._lines:
            self._lines.add(line)
            self._repeats = 0
        elif self._repeats < _MOST_REPEATS:
            self._repeats += 1
        else:
            self._repeats = 0
            self._busy[id(code)] = code
        return id(code) not in self._busy


def _runs_on_import(code: CodeType) -> bool:
    """Only the first scenario in a process would run the body of a module that it imports late."""
    return code.co_name == "<module>"
