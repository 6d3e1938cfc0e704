import subprocess
import sys

# Python clears the globals of the modules that are still alive at exit, and those of `sys` last.
# So an object that `sys` holds is finalised when our module has no globals left.
RAISES_EVENTS_AT_EXIT = """
import os
import sys

from pytest_llmfault._workspace import audit_events

heard = []


def listener(when):
    heard.append(when)


class Late:
    def __del__(self, audit=sys.audit, write=os.write):
        audit("example.unheard")
        audit("example.heard", "at exit")
        write(1, b"finalised")


audit_events.listen("example.heard", listener)
sys.audit("example.heard", "running")
assert heard == ["running"]
sys.kept = audit_events, sys.modules[__name__], Late()
"""


def test_an_event_after_python_has_cleared_the_modules_raises_no_error():
    command = [sys.executable, "-c", RAISES_EVENTS_AT_EXIT]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("finalised", "")
