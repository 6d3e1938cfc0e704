"""Where each framework's tool object keeps the code that it runs, and what it passes to that code.

The code lies beneath the framework's validation, error handling and timeout, so they stay in play.
No framework is imported here: one whose object we are given has been imported already.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

# The classes of what a framework passes beside the model's arguments, or of its annotation.
_INJECTED = (
    ("agents", "RunContextWrapper"),
    ("langchain_core.callbacks.base", "BaseCallbackManager"),
    ("langchain_core.callbacks.manager", "BaseRunManager"),
    ("langchain_core.runnables.config", "RunnableConfig"),
    ("langchain_core.tools.base", "InjectedToolArg"),
    ("langgraph.prebuilt", "ToolRuntime"),
    ("pydantic_ai", "RunContext"),
)


class Slot(NamedTuple):
    """An attribute that holds a tool's function."""

    owner: Any
    attribute: str


def slots_of(tool: object) -> list[Slot]:
    """Empty if it is no framework's tool object."""
    for (module, name), find in _FRAMEWORKS.items():
        if isinstance(tool, getattr(sys.modules.get(module), name, ())):
            return find(tool)
    return []


def is_injected(value: object, annotation: object = None) -> bool:
    """Whether an argument comes from a framework, and not from the model."""
    known = [getattr(sys.modules.get(module), name, None) for module, name in _INJECTED]
    # The arguments of an annotation are those of a union, or the marks in `Annotated`.
    for each in (value, annotation, *get_args(annotation)):
        cls: Any = each if issubclass(type(each), type) else type(each)
        if any(base is kind for base in cls.__mro__ for kind in known):
            return True
    return False


def _langchain(tool: Any) -> list[Slot]:
    if given := [name for name in ("func", "coroutine") if callable(getattr(tool, name, None))]:
        return [Slot(tool, name) for name in given]
    # A subclass of BaseTool, whose inherited `_arun` only hands `_run` to a thread.
    is_async = not type(tool)._arun.__module__.startswith("langchain_core.")
    return [Slot(tool, "_run"), Slot(tool, "_arun")] if is_async else [Slot(tool, "_run")]


def _pydantic_ai(tool: Any) -> list[Slot]:
    return [Slot(tool.function_schema, "function")]


def _openai_agents(tool: Any) -> list[Slot]:
    invoker = tool.on_invoke_tool
    if (invoke := getattr(invoker, "_invoke_tool_impl", None)) is None:
        return [Slot(tool, "on_invoke_tool")]
    # `@function_tool` keeps the function in a closure, and nowhere else that it calls.
    cells = dict(zip(invoke.__code__.co_freevars, invoke.__closure__ or (), strict=True))
    if "the_func" in cells:
        return [Slot(cells["the_func"], "cell_contents")]
    return [Slot(invoker, "_invoke_tool_impl")]


_FRAMEWORKS: dict[tuple[str, str], Callable[[Any], list[Slot]]] = {
    ("langchain_core.tools.base", "BaseTool"): _langchain,
    ("pydantic_ai.tools", "Tool"): _pydantic_ai,
    ("agents.tool", "FunctionTool"): _openai_agents,
}
