"""How a command ends."""

from enum import IntEnum


class Exit(IntEnum):
    CLEAN = 0
    FINDINGS = 1
    USAGE = 2
    # As a shell reports SIGINT and SIGPIPE.
    INTERRUPTED = 130
    BROKEN_PIPE = 141


class UsageError(Exception):
    """The user's mistake, shown without a traceback."""
