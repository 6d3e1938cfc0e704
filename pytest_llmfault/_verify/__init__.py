"""Drives an application through scenarios, and finds the smallest that break its policy."""
