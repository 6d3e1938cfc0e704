"""Runs the named benchmarks, or all of them. Exits 1 if a target is missed.

A name such as `release.helpdesk` runs one function of a section.
"""

import logging
import os
import sys
from importlib import import_module

from benchmarks.measuring import missed
from tests.offline import block_network

BENCHMARKS = [
    "calls",
    "plugin",
    "scale",
    "release",
    "applications",
    "isolation",
    "sweep",
    "cassettes",
]

if __name__ == "__main__":
    block_network()
    os.environ.update(ANTHROPIC_API_KEY="dummy", OPENAI_API_KEY="dummy")
    logging.getLogger().addHandler(logging.NullHandler())
    for name in sys.argv[1:] or BENCHMARKS:
        print(f"\n{name}", flush=True)
        section, _, function = name.partition(".")
        getattr(import_module(f"benchmarks.{section}"), function or "main")()
    sys.exit(bool(missed))
