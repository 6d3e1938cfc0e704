"""The simulated provider: picks each request's fault and healthy reply, and keeps the history."""

from pytest_llmfault._provider.exchange import FETCH, Break, Exchange, Fetched
from pytest_llmfault._provider.provider import Provider

__all__ = ["FETCH", "Break", "Exchange", "Fetched", "Provider"]
