"""Subjects for `verify`. In each, `{prompt}` marks the text that may vary."""

from collections.abc import Callable
from typing import Any

from pytest_llmfault._subjects.functions import FunctionCall
from pytest_llmfault._subjects.program import Program

__all__ = ["function"]


def function(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Program:
    """A function or a method, sync or async, and the arguments that it is called with."""
    return FunctionCall(fn, args, kwargs)
