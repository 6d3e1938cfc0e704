"""How long `verify` and the audit take beside the first release, on that release's agents.

CPU seconds of a whole process and its forks, each the median of three runs after a first that fills
the caches of bytecode. Hypothesis has its default of 100 examples.
"""

import os
import resource
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.measuring import judge, side_by_side

ROOT = Path(__file__).parents[1]
FIRST_RELEASE = "97ab575"
OFFLINE = f"{(ROOT / 'tests' / 'offline.py').read_text()}\nblock_network()\n"
VERIFY = """
import hypothesis, logging
from fixtures import {0} as agent
from pytest_llmfault import LLMFault, SpecViolation
logging.disable()
with LLMFault() as llmfault:
    try:
        settings = hypothesis.settings(database=None)
        print(llmfault.verify(agent.make_app, *agent.SPECS, settings=settings))
    except SpecViolation as violation:
        print(violation)
"""
AUDIT = "from pytest_llmfault._cli import main; main(['audit', 'fixtures.{0}:make_app'])"
WORK = {
    "verify passes the hardened agent": (VERIFY.format("hardened_agent"), "Verified in"),
    "verify fails the tutorial agent": (VERIFY.format("tutorial_agent"), "rules broken"),
    "the audit of the tutorial agent": (AUDIT.format("tutorial_agent"), "retry-after-ignored"),
}


def extract_from_first_release(folder, path):
    """Needs the repository's whole history, which a shallow clone lacks."""
    Path(folder).mkdir()
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE, path], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)


def cpu_of(folder, package, code, expecting):
    """A busy machine stretches CPU seconds less than the wall's, and nothing waits for I/O."""
    # pip compiles what it installs, which an editable checkout or another installer may not.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{folder}/bytecode"}
    env |= {"PYTHONPATH": str(package)}
    command = [sys.executable, "-c", OFFLINE + code]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    run = subprocess.run(command, cwd=f"{folder}/agents", env=env, capture_output=True, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert expecting in run.stdout, run.stderr
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    with tempfile.TemporaryDirectory() as folder:
        extract_from_first_release(f"{folder}/agents", "fixtures")
        extract_from_first_release(f"{folder}/old", "pytest_llmfault")
        for name, work in WORK.items():
            sides = (partial(cpu_of, folder, package, *work) for package in (ROOT, f"{folder}/old"))
            now, then = side_by_side(*sides, rounds=3)
            judge(f"{name}, over 0.1.0", now / then, f"{now:.1f} s against {then:.1f} s", at_most=1)
