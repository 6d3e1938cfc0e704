"""`--answer` and `--tier`, each of which says how to read one part of a call's result."""

from collections.abc import Callable, Mapping
from typing import Any

from pytest_llmfault._analysis.wording import describe_error
from pytest_llmfault._audit import startup
from pytest_llmfault._model.scenarios import Ask, Scenario
from pytest_llmfault._verify.runner import Runner, finish

Reader = Callable[[Any], Any]


class Field:
    """A dotted path of attributes, keys and indexes. It gives None for a result that lacks it."""

    def __init__(self, path: str) -> None:
        self._names = path.split(".")
        self._source = ""  # Only a result tells an attribute from a key.

    def __call__(self, result: Any) -> Any:
        try:
            return self.read(result)
        except (AttributeError, LookupError, TypeError):
            return None

    def read(self, result: Any) -> Any:
        source = "result"
        for name in self._names:
            if isinstance(result, Mapping) and name in result:
                result, source = result[name], f"{source}[{name!r}]"
            elif name.removeprefix("-").isdecimal():
                result, source = result[int(name)], f"{source}[{int(name)}]"
            else:
                result, source = getattr(result, name), f"{source}.{name}"
        self._source = source
        return result

    @property
    def _printed_as(self) -> str:
        """`Source` writes this in the printed tests."""
        return f"lambda result: {self._source}"


def reader(option: str, text: str | None) -> Reader | None:
    if text is None:
        return None
    if ":" in text:
        return startup.function_named(startup.checked_name(text), f"function for {option}")
    return Field(text)


def require_readable(runner: Runner, prompt: str, given: Mapping[str, Reader | None]) -> None:
    for option, read in given.items():
        calls = finish(runner.play(Scenario((Ask(prompt),)))).record.calls if read else ()
        if not read or not calls or calls[0].error:
            continue
        try:
            (read.read if isinstance(read, Field) else read)(calls[0].returned)
        except Exception as error:
            raise startup.Unauditable(
                f"{option} cannot read a healthy result: {describe_error(error)}.",
                "Give a field, as in choices.0.message.content, or a function, as in app:text_of.",
                shows_shape=False,
            ) from None
