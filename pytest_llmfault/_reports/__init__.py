"""Findings and histories, for people to read."""

from pytest_llmfault._reports.findings import violation_text
from pytest_llmfault._reports.timeline import timeline
from pytest_llmfault._safety.text import plain

__all__ = ["plain", "timeline", "violation_text"]
