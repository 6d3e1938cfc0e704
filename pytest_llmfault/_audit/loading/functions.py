"""Loads a function, a method or a factory."""

import inspect
from collections.abc import Callable
from typing import Any

from pytest_llmfault._audit.loading.modules import function_named
from pytest_llmfault._audit.loading.named import NamedSubject
from pytest_llmfault._audit.startup import Unauditable
from pytest_llmfault._subjects.functions import Factory, FunctionCall
from pytest_llmfault._subjects.program import Program


def load_function(named: NamedSubject) -> Program:
    found = function_named(named.path, "factory")
    if isinstance(named.args, dict):
        return FunctionCall(found, (), named.args, named.path)
    if named.args is not None:
        return FunctionCall(found, tuple(named.args), {}, named.path)
    if _takes_a_prompt(found):
        return FunctionCall(found, ("{prompt}",), {}, named.path)
    program = Factory(found, named.path)
    try:
        given = {"llmfault": None} if program.takes_harness else {}
        inspect.signature(found).bind(**given)
    except TypeError as error:
        raise Unauditable(f"The factory takes arguments: {error}.") from None
    except ValueError:
        pass  # A built-in has no signature.
    return program


def _takes_a_prompt(function: Callable[..., Any]) -> bool:
    """Whether it is `ask` itself. A class is a factory, and so is what needs no argument."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return False
    named = (
        each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    )
    needed = [each.name for each in named if each.default is each.empty]
    return len(needed) == 1 and needed != ["llmfault"] and not isinstance(function, type)
