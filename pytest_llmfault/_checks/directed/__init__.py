"""The scenarios with which `verify` probes each spec, one module for each.

Every scenario is judged by every spec, so a module holds only what `defaults` does not cover.
"""
