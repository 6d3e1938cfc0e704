"""Cassettes: recorded replies to replay, and new ones to keep."""

from pytest_llmfault._cassette.cassette import RECORD_MODES, Cassette

__all__ = ["RECORD_MODES", "Cassette"]
