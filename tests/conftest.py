import os
import signal
import sys
from pathlib import Path

import pytest
from _pytest.pytester import SysModulesSnapshot

from tests.offline import block_network

block_network()
# A shell ignores SIGINT for what it runs in the background, and subprocesses inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

os.environ.update(
    ANTHROPIC_API_KEY="dummy",
    GEMINI_API_KEY="dummy",
    LANGSMITH_TRACING="false",
    LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    LITELLM_MODE="PRODUCTION",
    LITELLM_OFFLINE_MODE="true",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    OPENAI_API_KEY="dummy",
    PYDANTIC_AI_NO_BANNER="1",
)


@pytest.fixture(scope="session")
def real_cassettes():
    """The folder of third-party recordings, which the repository does not hold."""
    folder = Path(__file__).parents[2] / "shared" / "cassettes"
    if not folder.is_dir():
        pytest.skip("needs the real recordings in ../shared/cassettes")
    return folder


def _forget_modules_in(folder):
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(folder)):
            del sys.modules[name]


@pytest.fixture
def project(monkeypatch, pytester):
    """A pytester whose tests can import `tests.sdks` and `fixtures`, and stay offline."""
    # pytester forgets the modules that a run imports, and a second copy would patch twice.
    monkeypatch.setattr(SysModulesSnapshot, "restore", lambda _: _forget_modules_in(pytester.path))
    root = str(Path(__file__).parents[1])
    monkeypatch.setenv("PYTHONPATH", root)
    monkeypatch.setenv("COLUMNS", "120")
    pytester.makeconftest("from tests.offline import block_network\nblock_network()")
    pytester.makeini("[pytest]\nasyncio_default_fixture_loop_scope = function")
    return pytester
