"""Carries the application's requests to the simulated provider, and plays its answers."""

from pytest_llmfault._transports.activation import intercepting

__all__ = ["intercepting"]
