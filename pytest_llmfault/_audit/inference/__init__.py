"""Infers each spec from experiments on the application."""
