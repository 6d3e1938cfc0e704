import pytest

from tests.loopback import loopback_server


@pytest.fixture(scope="session")
def gateway():
    """A host that is not a provider's own, and that no request may reach."""
    with loopback_server() as server:
        yield server
    assert server.seen == []
