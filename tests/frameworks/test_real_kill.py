"""A crash unwinds the stack and a kill does not, so only a kill shows what an agent has saved."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from fixtures.tool_agents.shop import clerk
from pytest_llmfault import faults


@pytest.mark.parametrize(("durability", "pays_again"), [("sync", False), ("exit", True)])
def test_a_real_kill(llmfault, tmp_path, durability, pays_again):
    llmfault.reply(clerk)
    llmfault.inject(faults.ok(times=2), faults.hang())  # the request that follows the refund
    command = [sys.executable, "-m", "fixtures.tool_agents.worker", tmp_path / "db", durability]

    with llmfault.serve() as served:
        env = os.environ | served.env | {"PYTHONPATH": str(Path(__file__).parents[2])}
        with subprocess.Popen(command, env=env) as worker:
            while len(llmfault.history.attempts) < 3 and worker.poll() is None:
                time.sleep(0.05)
            worker.kill()
        refunds = subprocess.check_output(command, env=env, text=True)

    assert ("A17" in refunds) == pays_again
