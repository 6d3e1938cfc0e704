"""Searches for the healthy replies that take a program furthest."""
