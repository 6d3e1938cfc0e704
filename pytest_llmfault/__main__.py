"""`python -m pytest_llmfault`: the same as the `llmfault` command."""

import sys

from pytest_llmfault._cli import main

if __name__ == "__main__":
    sys.exit(main())
