"""The arguments that a function is called with."""

import dataclasses
import inspect
import keyword
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from pathlib import PurePath
from typing import Any

from pytest_llmfault._reports.printing import Import
from pytest_llmfault._reports.source import SourceWriter
from pytest_llmfault._subjects.actions import Invoke
from pytest_llmfault._subjects.conversion import converted, parameter_types
from pytest_llmfault._subjects.inputs import PROMPT, field_names, has_prompt, with_prompt

__tracebackhide__ = True


@dataclass(frozen=True)
class Arguments:
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def has_prompt(self) -> bool:
        return has_prompt((self.args, self.kwargs))

    def are_just_the_prompt(self, function: Callable[..., Any]) -> bool:
        """Whether the function can serve as `ask(prompt)` as it is."""
        if self.kwargs or [type(each) for each in self.args] != [str] or self.args[0] != PROMPT:
            return False
        with suppress(ValueError):  # An enum refuses the mark, which shows that it is converted.
            return type(self.made_for(function, PROMPT).args[0]) is str
        return False

    def mismatch(self, function: Callable[..., Any]) -> str | None:
        """Why the function cannot be called with these, in Python's words."""
        try:
            inspect.signature(function).bind(*self.args, **self.kwargs)
        except TypeError as error:
            return str(error)
        except ValueError:
            pass  # A built-in has no signature.
        return None

    def made_for(self, function: Callable[..., Any], prompt: str) -> "Arguments":
        """New values for one call, which may change them, in the types that it asks for."""
        args, kwargs = with_prompt((self.args, self.kwargs), prompt)
        try:
            types = parameter_types(function)
            positional = inspect.signature(function).bind_partial(*args).arguments
        except (TypeError, ValueError):
            return Arguments(args, kwargs)  # The call will tell whether they fit.
        # Those past the last named parameter go to `*args`, whose name comes last.
        names = [*positional, *list(positional)[-1:] * len(args)]
        return Arguments(
            tuple(
                converted(value, types.get(name)) for value, name in zip(args, names, strict=False)
            ),
            {name: converted(value, types.get(name)) for name, value in kwargs.items()},
        )

    def invoker(self, function: Callable[..., Any]) -> Invoke:
        if self.are_just_the_prompt(function):
            return function

        def invoke(prompt: str) -> Any:
            made = self.made_for(function, prompt)
            try:
                return function(*made.args, **made.kwargs)
            except SystemExit as ended:
                if ended.code:
                    raise
                return None  # This is how a script's `main` ends well.

        invoke.__name__ = getattr(function, "__name__", type(function).__name__)
        invoke.__wrapped__ = function  # type: ignore[attr-defined]
        return invoke

    def written(self, source: SourceWriter) -> list[str]:
        """Each argument as it stands in a call."""
        written = [_written(value, source, f"argument_{n}") for n, value in enumerate(self.args, 1)]
        for name, value in self.kwargs.items():
            if name.isidentifier() and not keyword.iskeyword(name):
                written.append(f"{name}={_written(value, source, name)}")
            else:
                written.append(f"**{_written({name: value}, source, 'keyword')}")
        return written


JUST_THE_PROMPT = Arguments((PROMPT,))


def _written(value: Any, source: SourceWriter, name: str) -> str:
    """Unlike other objects in a reproduction, an argument that is data is built again."""

    def each(item: object) -> str:
        return _written(item, source, name)

    kind = type(value)
    if kind is dict:
        return "{" + ", ".join(f"{each(key)}: {each(item)}" for key, item in value.items()) + "}"
    if kind is list:
        return f"[{', '.join(map(each, value))}]"
    if kind is tuple:
        return f"({', '.join(map(each, value))}{',' if len(value) == 1 else ''})"
    if isinstance(value, PurePath):
        source.imports.add(Import("pathlib", "Path"))
        return f"Path({str(value)!r})"
    if isinstance(value, Enum):
        return f"{source.write(kind, kind.__name__)}({each(value.value)})"
    if field_names(kind) is None or source.global_name(value):
        return source.write_named(value, None, name)
    if dataclasses.is_dataclass(kind):
        given = {item.name: item.name for item in dataclasses.fields(kind) if item.init}
    else:
        fields = kind.model_fields.items()
        given = {key: item.alias or key for key, item in fields if key in value.model_fields_set}
    keywords = Arguments((), {alias: getattr(value, key) for key, alias in given.items()})
    return f"{source.write(kind, kind.__name__)}({', '.join(keywords.written(source))})"
