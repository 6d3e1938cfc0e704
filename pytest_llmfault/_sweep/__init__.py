"""Reruns a passing test with each fault at each of its requests, and judges the reruns."""
