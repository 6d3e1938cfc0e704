"""Keeps our output safe: it has no keys or control characters, and no file is half-written."""
