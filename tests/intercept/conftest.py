import pytest

from tests.loopback import loopback_server


@pytest.fixture(scope="module")
def _running_server():
    with loopback_server() as server:
        yield server


@pytest.fixture
def server(_running_server):
    _running_server.seen.clear()
    return _running_server
