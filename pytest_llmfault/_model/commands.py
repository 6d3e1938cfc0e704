"""What one run of a command gives its caller."""

import signal
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, final

# The class of a failure that is no uncaught exception, but only a status other than 0.
CHOSEN_EXIT = "subprocess.CalledProcessError"


@final
@dataclass(frozen=True, kw_only=True)
class CommandResult:
    """How a command ended, what it printed, and the files that it wrote."""

    status: int  # negative if a signal ended it, as in `subprocess`
    stdout: str
    stderr: str
    files: Mapping[str, str] = field(repr=False)  # the text of each, by its absolute path
    # Unless the status is 0, the `Raised` that checks read: the uncaught exception, or the exit.
    _failure: Any = field(default=None, repr=False, compare=False)


def name_of_status(status: int) -> str:
    """What follows "exits with": a number, or a signal's name."""
    with suppress(ValueError):
        return signal.Signals(-status).name
    return str(status)
