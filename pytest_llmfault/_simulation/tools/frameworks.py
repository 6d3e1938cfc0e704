"""Where each framework's tool object keeps the code that it runs, and what it passes to that code.

The code lies beneath the framework's validation, error handling and timeout, so they stay in play.
No framework is imported here: if we are given its object, it has been imported already.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

from pytest_llmfault._clock import private, unsupported
from pytest_llmfault._model.libraries import LIBRARIES

_INJECTED = [path for library in LIBRARIES.values() for path in library.injected_into_tools]


class Slot(NamedTuple):
    """An attribute that holds a tool's function."""

    owner: Any
    attribute: str


def slots_of(tool: object) -> list[Slot]:
    """Empty if it is no framework's tool object."""
    for package, find_slots in _FRAMEWORKS.items():
        tool_class = _loaded_class(LIBRARIES[package].tool_class)
        if tool_class and isinstance(tool, tool_class):
            return find_slots(tool)
    return []


def is_injected(value: object, annotation: object = None) -> bool:
    """Whether an argument comes from a framework, and not from the model."""
    known = [_loaded_class(path) for path in _INJECTED]
    # The arguments of an annotation are those of a union, or the marks in `Annotated`.
    for candidate in (value, annotation, *get_args(annotation)):
        cls: Any = candidate if issubclass(type(candidate), type) else type(candidate)
        if any(base is kind for base in cls.__mro__ for kind in known):
            return True
    return False


def _loaded_class(path: str) -> type | None:
    module, _, name = path.partition(":")
    return getattr(sys.modules.get(module), name, None)


def _langchain(tool: Any) -> list[Slot]:
    if given := [name for name in ("func", "coroutine") if callable(getattr(tool, name, None))]:
        return [Slot(tool, name) for name in given]
    # A subclass of BaseTool, whose inherited `_arun` only hands `_run` to a thread.
    is_async = not private(type(tool), "_arun").__module__.startswith("langchain_core.")
    return [Slot(tool, "_run"), Slot(tool, "_arun")] if is_async else [Slot(tool, "_run")]


def _pydantic_ai(tool: Any) -> list[Slot]:
    return [Slot(tool.function_schema, "function")]


def _openai_agents(tool: Any) -> list[Slot]:
    invoker = tool.on_invoke_tool
    module = sys.modules["agents.tool"]
    if type(invoker).__module__ != module.__name__:  # The user has written the invoker.
        return [Slot(tool, "on_invoke_tool")]
    invoke = private(invoker, "_invoke_tool_impl")
    if getattr(invoke, "__globals__", None) is not vars(module):  # It runs an agent, or MCP.
        return [Slot(invoker, "_invoke_tool_impl")]
    # `@function_tool` keeps the function in a closure, and nowhere else that it calls.
    closure = dict(zip(invoke.__code__.co_freevars, invoke.__closure__ or (), strict=True))
    variable = LIBRARIES["agents"].tool_closure_variable
    if variable not in closure:
        raise unsupported(module, f"variable {variable!r} in function_tool")
    return [Slot(closure[variable], "cell_contents")]


_FRAMEWORKS: dict[str, Callable[[Any], list[Slot]]] = {
    "langchain_core": _langchain,
    "pydantic_ai": _pydantic_ai,
    "agents": _openai_agents,
}
