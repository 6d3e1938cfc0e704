"""The simulated provider: picks each request's fault and healthy reply, and keeps the history."""

from pytest_llmfault._provider.exchange import Exchange
from pytest_llmfault._provider.healthy import Break, Fetch, Fetched, Miss
from pytest_llmfault._provider.provider import Provider

__all__ = ["Break", "Exchange", "Fetch", "Fetched", "Miss", "Provider"]
