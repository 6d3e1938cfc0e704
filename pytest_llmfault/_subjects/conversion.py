"""Turns JSON's values into the types that a function's parameters are annotated with."""

import builtins
import dataclasses
import inspect
import typing
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import NoneType, SimpleNamespace, UnionType
from typing import Any


def parameter_types(function: Callable[..., Any]) -> dict[str, Any]:
    """Leaves out annotations that cannot be evaluated, as those for type checkers alone."""
    defined = inspect.unwrap(function.__init__ if isinstance(function, type) else function)  # type: ignore[misc]
    names = vars(inspect.getmodule(function) or builtins) | getattr(defined, "__globals__", {})
    types: dict[str, Any] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.annotation is not parameter.empty:
            annotated = SimpleNamespace(__annotations__={name: parameter.annotation})
            with suppress(NameError, AttributeError, SyntaxError, TypeError):
                types |= typing.get_type_hints(annotated, names)
    return types


def without_none(annotation: Any) -> Any:
    """`X` for `X | None`."""
    if typing.get_origin(annotation) in (typing.Union, UnionType):
        others = [each for each in typing.get_args(annotation) if each is not NoneType]
        if len(others) == 1:
            return others[0]
    return annotation


def converted(value: Any, annotation: Any) -> Any:
    """Makes a pydantic model, a dataclass, a path or an enum, also in a list. Leaves the rest."""
    kind = without_none(annotation)
    if typing.get_origin(kind) in (list, Sequence) and type(value) is list:
        item_type, *_ = *typing.get_args(kind), Any
        return [converted(item, item_type) for item in value]
    if not isinstance(kind, type) or typing.get_origin(kind):
        return value
    if type(value) is dict and hasattr(kind, "model_validate"):
        return kind.model_validate(value)
    if type(value) is dict and dataclasses.is_dataclass(kind):
        types = parameter_types(kind)
        return kind(**{name: converted(item, types.get(name)) for name, item in value.items()})
    if type(value) is str and issubclass(kind, PurePath):
        return kind(value)
    if type(value) in (str, int) and issubclass(kind, Enum):
        return kind(value)
    return value
