import pytest


@pytest.fixture
def server(llmfault):
    with llmfault.serve() as served:
        yield served
