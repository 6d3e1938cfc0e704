import pytest

from pytest_llmfault import LLMFault


@pytest.fixture
def harness():
    with LLMFault() as active:
        yield active
