"""Says why nothing was found: the nearest recording, or the nearest file."""

import difflib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_llmfault._cassette.aws_accounts import hidden_in_arns
from pytest_llmfault._cassette.recordings import Conversation, Recording
from pytest_llmfault._safety.text import masked

_MAX_LINES = 12
_LINES_A_SIDE = _MAX_LINES // 2 - 1  # Each side of a change also has a line for "...".
_WIDTH = 100
_COMPARED_LINES = 400  # difflib is quadratic


def missing_file(path: Path) -> str:
    folder = next(parent for parent in path.absolute().parents if parent.is_dir())
    files = [*folder.glob("*"), *folder.glob("*/*")]
    names = {str(file.relative_to(folder)) for file in files if file.is_file()}
    nearest = difflib.get_close_matches(str(path.absolute().relative_to(folder)), names, n=1)
    return (
        f"The cassette {path} does not exist."
        + (f" Did you mean {folder / nearest[0]}?" if nearest else "")
        + ' To record it, pass record="once" or run pytest with --llmfault-record=once.'
    )


def nearest_diff(conversation: Conversation, recordings: Sequence[Recording]) -> list[str]:
    """A few lines that show how `conversation` differs from the recording most like it."""
    sent = _lines(conversation)
    words = _words(sent)

    def likeness(recording: Recording) -> float:
        other = _words(_lines(recording.match.conversation))
        return len(words & other) / len(words | other)

    nearest = max(recordings, key=likeness)
    changes = list(_changes(_lines(nearest.match.conversation), sent))
    if len(changes) > _MAX_LINES:
        changes[_MAX_LINES:] = ["  ..."]
    return [
        f"The nearest is recording {recordings.index(nearest) + 1} of {len(recordings)} "
        "(- recorded, + sent):",
        *(f"  {line}" for line in changes),
    ]


def _lines(conversation: Conversation) -> list[str]:
    lines = [f"api: {conversation.api}", f"model: {conversation.model}"]
    for turn in conversation.turns or ():
        # Lines are quoted, so that white space shows and control characters stay text.
        said = [repr(line) for line in turn.content.splitlines(keepends=True)]
        first, *others = said + [repr(extra)[1:-1] for extra in turn.extras]
        lines += [f"{turn.role}: {first}", *(f"{' ' * len(turn.role)}  {line}" for line in others)]
    return [hidden_in_arns(line) for line in lines]


def _words(lines: list[str]) -> set[str]:
    return {*lines, *re.findall(r"\w+", " ".join(lines))}


def _changes(recorded: list[str], sent: list[str]) -> Iterator[str]:
    start = _shared(recorded, sent)
    old, new = (lines[start : start + _COMPARED_LINES] for lines in (recorded, sent))
    for verb, i1, i2, j1, j2 in difflib.SequenceMatcher(None, old, new).get_opcodes():
        if verb == "equal":
            continue
        # Mask first, since an excerpt could cut off the prefix by which a key is recognised.
        gone, added = _masked(old[i1:i2]), _masked(new[j1:j2])
        column = _shared(gone[0], added[0]) if verb == "replace" else 0
        for sign, lines in (("-", gone), ("+", added)):
            shown = lines[:_LINES_A_SIDE]
            yield from (
                f"{sign} {_excerpt(line, 0 if n else column)}" for n, line in enumerate(shown)
            )
            if len(lines) > len(shown):
                yield f"{sign} ..."


def _masked(lines: list[str]) -> list[str]:
    return [masked(line, keep_prefix=False) for line in lines]


def _shared(old: Sequence[str], new: Sequence[str]) -> int:
    """The length of the start that both have in common."""
    differing = (n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(differing, min(len(old), len(new)))


def _excerpt(line: str, column: int) -> str:
    """The start of the line, and the part around `column`."""
    start, context = 20, 25  # characters that are kept of the start, and before the column
    if column > _WIDTH * 2 // 3:  # Too little of the difference would show.
        line = f"{line[:start]}...{line[column - context :]}"
    return line if len(line) <= _WIDTH else f"{line[:_WIDTH]}..."
