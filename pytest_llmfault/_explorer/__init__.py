"""Chooses scenarios for a subject, has them played and judged, and shrinks those that fail."""
