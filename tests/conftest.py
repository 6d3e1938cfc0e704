import os
from pathlib import Path

import pytest

from tests.offline import block_network

block_network()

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
