"""The simulated provider behind a real socket, for clients that cannot be patched."""

from pytest_llmfault._transports.server.environment import environment, variables
from pytest_llmfault._transports.server.listener import LOOPBACK, Server

__all__ = ["LOOPBACK", "Server", "environment", "variables"]
