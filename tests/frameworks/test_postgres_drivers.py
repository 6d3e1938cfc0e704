"""PostgreSQL's drivers connect from C, and a confined application must still not reach a server."""

import socket

import psycopg
import psycopg2
import pytest


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return unused.getsockname()[1]


@pytest.mark.parametrize(
    "connect", [psycopg.connect, psycopg.AsyncConnection.connect, psycopg2.connect]
)
@pytest.mark.parametrize("is_allowed", [False, True])
def test_a_local_server(llmfault, port, connect, is_allowed):
    llmfault.confine(allow_hosts=[f"localhost:{port}"] if is_allowed else [])
    error = llmfault.run(connect, f"postgresql://app@127.0.0.1:{port}/app").error
    assert isinstance(error, psycopg.OperationalError | psycopg2.OperationalError)
    assert ("pytest-llmfault refused" in str(error)) != is_allowed
