"""Subjects for `verify`. In each, `{prompt}` marks the text that may vary."""

from collections.abc import Callable
from typing import Any

from pytest_llmfault._model.validation import check_function
from pytest_llmfault._subjects.arguments import Arguments
from pytest_llmfault._subjects.functions import FunctionCall

__all__ = ["function"]


def function(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> FunctionCall:
    """A function or a method, sync or async, and the arguments that it is called with.

    Each call gets its own copy of the arguments that are data, with JSON's values converted to the
    types of the parameters. Without `{prompt}` in them, every call has the same input.
    """
    check_function("fn", fn, "to call with the arguments")
    arguments = Arguments(args, kwargs)
    if mismatch := arguments.mismatch(fn):
        raise TypeError(f"apps.function() has the wrong arguments for {fn!r}: {mismatch}.")
    return FunctionCall(fn, arguments)
