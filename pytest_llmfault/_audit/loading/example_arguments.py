"""Suggests the `--args` for a function, from its signature. The user has to check them."""

import inspect
import json
import shlex
import sys
import typing
from collections.abc import Callable, Sequence
from enum import Enum
from pathlib import PurePath
from typing import Any

from pytest_llmfault._subjects.conversion import parameter_types, without_none
from pytest_llmfault._subjects.inputs import PROMPT, field_names, has_prompt

_UNKNOWN = "..."
_DEEPEST = 4  # A model may hold models of its own type.
_BY_TYPE: dict[object, object] = {bool: False, int: 1, float: 1.0}


def flag_for(function: Callable[..., Any]) -> str:
    example = for_function(function)
    parameters = inspect.signature(function).parameters.values()
    is_positional = all(
        each.kind != each.KEYWORD_ONLY for each in parameters if each.name in example
    )
    has_only_positions = any(each.kind == each.POSITIONAL_ONLY for each in parameters)
    as_list = is_positional and (len(example) == 1 or has_only_positions)
    return f"--args {shlex.quote(json.dumps(list(example.values()) if as_list else example))}"


def for_function(function: Callable[..., Any]) -> dict[str, Any]:
    """A value for each parameter that needs one. The first text among them is the prompt."""
    example = _for_parameters(function, 0)
    if example and (state := _input_of_graph(getattr(function, "__self__", None))):
        example[next(iter(example))] = state
    if has_prompt(example):
        return example
    marked: dict[str, Any] = json.loads(json.dumps(example).replace(_UNKNOWN, PROMPT, 1))
    return marked


def _for_parameters(function: Callable[..., Any], depth: int) -> dict[str, Any]:
    types = parameter_types(function)
    return {
        name: _for_type(types.get(name), depth)
        for name, each in inspect.signature(function).parameters.items()
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }


def _for_type(annotation: Any, depth: int) -> object:
    kind = without_none(annotation)
    origin, items = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin is typing.Literal:
        return items[0] if isinstance(items[0], str | int) else _UNKNOWN
    if not isinstance(origin, type) or depth > _DEEPEST:
        return _UNKNOWN
    if origin is list:
        return [_for_type(items[0] if items else None, depth + 1)]
    if origin is dict:
        return {"key": _UNKNOWN}
    if issubclass(origin, PurePath):
        return "path/to/file"
    if issubclass(origin, Enum):
        return next((each.value for each in origin if isinstance(each.value, str | int)), _UNKNOWN)
    if field_names(origin) is not None:
        return _for_parameters(origin, depth + 1)
    return _BY_TYPE.get(origin, _UNKNOWN)


def _input_of_graph(graph: Any) -> dict[str, Any] | None:
    """LangGraph's methods take any input, and only the graph knows its fields."""
    langgraph = sys.modules.get("langgraph.pregel")
    if langgraph is None or not isinstance(graph, langgraph.Pregel):
        return None
    fields = list(graph.get_input_jsonschema().get("properties", ()))
    return graph_input(fields) if fields else None


def graph_input(fields: Sequence[str]) -> dict[str, Any]:
    """An input for a graph whose state has these fields."""
    return {"messages": [["user", PROMPT]]} if "messages" in fields else {fields[0]: PROMPT}
