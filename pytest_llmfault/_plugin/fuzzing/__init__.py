"""Runs a test under Hypothesis, with a fresh simulation for each example."""
