"""Cassettes: recorded replies to replay, and new ones to keep."""

from pytest_llmfault._cassette.cassette import Cassette

__all__ = ["Cassette"]
