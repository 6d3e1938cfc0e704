"""Hides the audit's own arguments from an application that parses `sys.argv`."""

import sys
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock


class _NoArguments(list[str]):
    was_parsed = False

    def __getitem__(self, index: Any) -> Any:
        self.was_parsed |= index != 0  # Many libraries look at the program's name.
        return super().__getitem__(index)


def hidden() -> AbstractContextManager[object]:
    return mock.patch.object(sys, "argv", _NoArguments(sys.argv[:1]))


def was_parsed() -> bool:
    """Whether this process has looked for arguments, as a module may when it is imported."""
    return isinstance(sys.argv, _NoArguments) and sys.argv.was_parsed
