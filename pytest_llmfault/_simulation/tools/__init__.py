"""Works out what a test means by a tool, and how to put it under observation."""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from pytest_llmfault._model.tools import Function, watch_of
from pytest_llmfault._model.validation import unknown
from pytest_llmfault._simulation.tools import mcp
from pytest_llmfault._simulation.tools.frameworks import Slot, slots_of
from pytest_llmfault._simulation.tools.wrappers import watched

__tracebackhide__ = True

_ACCEPTED = (
    "a function, a dotted path such as 'app.tools.search', a tool object of LangChain,"
    " pydantic-ai or openai-agents, or an MCP client"
)


@dataclass(frozen=True)
class Tool:
    name: str | None  # None for all the tools of an MCP client
    handle: Any  # what the test gets back
    # This patches the tool in place, and returns a function that undoes the patch.
    patch: Callable[[], Callable[[], None]] | None = None


def resolve(tool: Any, name: str | None) -> Tool:
    if name is not None and not (isinstance(name, str) and name):
        raise TypeError(f"name={name!r} must be the name by which the model calls the tool.")
    slot = None
    if isinstance(tool, str):
        slot = _slot_at(tool)
        tool = getattr(*slot)
    if mcp.is_mcp(tool):
        return Tool(name, tool, functools.partial(mcp.watch, tool))
    if slots := slots_of(tool):
        name = _name(getattr(*slots[0]), name, tool.name)
        return Tool(name, tool, functools.partial(_patch, slots, name))
    if not callable(tool) or isinstance(tool, type):
        raise TypeError(f"A tool is {_ACCEPTED}: got {tool!r}.")
    name = _name(tool, name, slot.attribute if slot else _own_name(tool))
    handle = tool if watch_of(tool) else watched(tool, name)
    return Tool(name, handle, slot and functools.partial(_patch, [slot], name))


def _slot_at(path: str) -> Slot:
    owner_path, _, attribute = path.replace(":", ".").rpartition(".")
    if not owner_path:
        raise ValueError(
            f"A tool is {_ACCEPTED}: got {path!r}. To aim a fault at a tool by its name, write"
            f" inject(..., target={f'tool/{path}'!r})."
        )
    try:
        owner = pkgutil.resolve_name(owner_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"Cannot patch the tool {path!r}: {error}.") from error
    if not hasattr(owner, attribute):
        raise ValueError(
            f"Cannot patch the tool {path!r}. {unknown('name', attribute, dir(owner))}"
        )
    return Slot(owner, attribute)


def _own_name(function: Function) -> object:
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    name = getattr(function, "__name__", None) or getattr(function, "name", None)
    return None if name == "<lambda>" else name


def _name(function: Function, given: str | None, own: object) -> str:
    if watch := watch_of(function):
        if given not in (None, watch.name):
            raise ValueError(f"name={given!r}: this tool is watched already, as {watch.name!r}.")
        return watch.name
    if not isinstance(name := given or own, str):
        raise TypeError(f"{function!r} has no name. Pass the one that the model uses, as name=.")
    return name


def _patch(slots: list[Slot], name: str) -> Callable[[], None]:
    with ExitStack() as undoing:
        for slot in slots:
            if not watch_of(getattr(*slot)):
                undoing.callback(_replace(slot, name))
        return undoing.pop_all().close


def _replace(slot: Slot, name: str) -> Callable[[], object]:
    owner, attribute = slot
    original = getattr(owner, attribute)
    replacement: object
    if isinstance(owner, type):
        original = inspect.getattr_static(owner, attribute)
    if isinstance(original, staticmethod | classmethod):
        replacement = type(original)(watched(original.__func__, name))
    elif isinstance(owner, type) and not inspect.isfunction(original):
        replacement = staticmethod(watched(getattr(owner, attribute), name))
    else:
        replacement = watched(original, name)
    # An object's own `__setattr__` is bypassed: pydantic's refuses methods, and a frozen
    # dataclass's refuses everything.
    is_plain = isinstance(owner, type | ModuleType)
    assign, remove = (setattr, delattr) if is_plain else (object.__setattr__, object.__delattr__)
    is_inherited = attribute not in getattr(owner, "__dict__", (attribute,))
    try:
        assign(owner, attribute, replacement)
    except (AttributeError, TypeError) as error:
        raise TypeError(
            f"Cannot patch the tool {name!r}: {error}. Pass the function itself, and give the"
            " application what comes back."
        ) from None
    if is_inherited and attribute in vars(owner):
        return lambda: remove(owner, attribute)
    return lambda: assign(owner, attribute, original)
