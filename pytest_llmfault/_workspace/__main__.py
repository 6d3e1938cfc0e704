"""Restores the files of runs that have died. `guardian` runs it, with the store's path."""

import sys

from pytest_llmfault._workspace.undo_log import Store

if __name__ == "__main__":
    Store(sys.argv[1]).recover(has_just_died=sys.argv[2])
