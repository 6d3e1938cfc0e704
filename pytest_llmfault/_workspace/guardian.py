"""A shell that waits for this process to end, and restores the files if it was killed."""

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
    """Starts the guardian, and returns a descriptor whose closing wakes it.

    If the guardian cannot be started, the next run restores the files instead.
    """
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
            setpgroup=0,  # The guardian must survive a kill of our whole process group.
        )
        os.waitpid(pid, 0)
    os.close(reading)
    return writing
