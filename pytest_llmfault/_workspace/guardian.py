"""A shell that waits for this process to end, and then restores what a kill left changed."""

import os
import sys
from contextlib import suppress
from pathlib import Path

# The shell forks and exits at once, so the application never sees a child that it did not start.
# Nothing is ever written to the pipe: `read` returns when this process and its forks have ended.
_SCRIPT = """
trap '' HUP INT TERM
exec 3<&0
(read line <&3; [ -d "$2/$3" ] && cd "$1" && exec "$0" -m pytest_llmfault._workspace "$2" "$3") &
"""
_PACKAGE_FOLDER = str(Path(__file__).parents[2])


def start_guardian(store: str, run: str) -> int | None:
    """Returns a descriptor, whose closing wakes it. With no guardian, the next run restores."""
    if not hasattr(os, "posix_spawn"):
        return None
    reading, writing = os.pipe()
    with suppress(OSError):
        pid = os.posix_spawn(
            "/bin/sh",
            ["sh", "-c", _SCRIPT, sys.executable, _PACKAGE_FOLDER, store, run],
            os.environ,
            file_actions=[
                (os.POSIX_SPAWN_DUP2, reading, 0),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
            ],
            setpgroup=0,  # A kill of our whole process group must miss it.
        )
        os.waitpid(pid, 0)
    os.close(reading)
    return writing
