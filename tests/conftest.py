import os
import signal
import sys
from pathlib import Path

import hypothesis
import pytest
from _pytest.pytester import SysModulesSnapshot

from tests.offline import block_network

block_network()
# A run must not pass or fail by chance. With --hypothesis-profile=default, it searches afresh.
hypothesis.settings.register_profile("fixed", derandomize=True, database=None)
hypothesis.settings.load_profile("fixed")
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
if "LLMFAULT_TEST_REDIS" in os.environ:
    os.environ["HELPDESK_REDIS"] = os.environ["LLMFAULT_TEST_REDIS"]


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
    # A file that is rewritten within a second, at the same size, would run from its old bytecode.
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    root = str(Path(__file__).parents[1])
    monkeypatch.setenv("PYTHONPATH", root)
    monkeypatch.setenv("COLUMNS", "120")
    pytester.makeconftest("from tests.offline import block_network\nblock_network()")
    # The pytest-asyncio that runs on pytest 8.0 lacks this option, and later ones warn without it.
    has_option = pytest.version_tuple >= (8, 2)
    pytester.makeini("[pytest]\n" + "asyncio_default_fixture_loop_scope = function" * has_option)
    return pytester
