"""Runs the named benchmarks, or all of them. Exits 1 if a target is missed."""

import logging
import os
import sys
from importlib import import_module

from benchmarks.measuring import missed
from tests.offline import block_network

BENCHMARKS = ["calls", "plugin", "scale", "release", "isolation", "sweep", "cassettes"]

if __name__ == "__main__":
    block_network()
    os.environ.update(ANTHROPIC_API_KEY="dummy", OPENAI_API_KEY="dummy")
    logging.getLogger().addHandler(logging.NullHandler())
    for name in sys.argv[1:] or BENCHMARKS:
        print(f"\n{name}", flush=True)
        import_module(f"benchmarks.{name}").main()
    sys.exit(bool(missed))
