"""`stopwatch.py FILE LIMIT COMMAND...` runs a command, and writes what it cost to FILE as JSON.

It is a small process of its own, because on Linux a child's peak memory starts at its parent's.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

BYTES_IN_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


def main(file, limit, *command):
    start, stopped = time.monotonic(), False
    child = subprocess.Popen(command, process_group=0)
    try:
        child.wait(float(limit))
    except subprocess.TimeoutExpired:
        stopped = True
    finally:
        if child.poll() is None:
            os.killpg(child.pid, signal.SIGKILL)
            child.wait()
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    cost = {
        "wall": time.monotonic() - start,
        "cpu": used.ru_utime + used.ru_stime,
        "peak_mib": used.ru_maxrss * BYTES_IN_MAXRSS_UNIT / 2**20,
        "stopped": stopped,
    }
    Path(file).write_text(json.dumps(cost))


if __name__ == "__main__":
    main(*sys.argv[1:])
