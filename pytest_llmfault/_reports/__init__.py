"""Findings and histories, for people to read."""

from pytest_llmfault._reports.safe_text import plain
from pytest_llmfault._reports.text import violation_text
from pytest_llmfault._reports.timeline import timeline

__all__ = ["plain", "timeline", "violation_text"]
