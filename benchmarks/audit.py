"""How long `llmfault audit` takes, from the start of its process to the end.

The median of three runs, after a first that fills the caches of bytecode.
"""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import judge, side_by_side

ROOT = Path(__file__).parents[1]
# As the `llmfault` script starts, and offline like the tests.
OFFLINE = "from tests.offline import block_network; block_network()"
COMMAND = f"{OFFLINE}; import sys; from pytest_llmfault._cli import main; sys.exit(main())"


def cpu_of(bytecode, code, *arguments, expecting=""):
    """CPU seconds, which a busy machine stretches less than the wall's. Nothing waits for I/O."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-c", code, *arguments]
    # pip compiles what it installs, which an editable checkout or another installer may not.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
    run = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert expecting in run.stdout, run.stderr
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    arguments = "audit", "fixtures.tutorial_agent:make_app"
    with tempfile.TemporaryDirectory() as bytecode:
        whole, importing = side_by_side(
            lambda: cpu_of(bytecode, COMMAND, *arguments, expecting="ERROR retry-after-ignored"),
            lambda: cpu_of(bytecode, "import fixtures.tutorial_agent"),
            rounds=3,
        )
    detail = f"a process that only imports the agent takes {importing:.2f}"
    judge("the whole command on the tutorial agent, s", whole, detail, at_most=5)
