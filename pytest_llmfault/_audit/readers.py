"""`--answer` and `--tier`, each of which says how to read one part of a call's result."""

from collections.abc import Mapping, Sequence
from typing import Any

from pytest_llmfault._analysis.results import has_failed, label_of
from pytest_llmfault._analysis.tiers import TIERS
from pytest_llmfault._audit import startup
from pytest_llmfault._audit.loading.modules import function_named
from pytest_llmfault._audit.loading.named import located
from pytest_llmfault._explorer.executor import Executor
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.scenarios import Ask, Scenario
from pytest_llmfault._model.snapshots import Reader, Snapshot, Unreadable
from pytest_llmfault._model.values import leaves
from pytest_llmfault._subjects.program import finish
from pytest_llmfault._subjects.subject import Play


class Field:
    """A path of attributes, keys and indexes. It gives None for a result that lacks it."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self.expression = ""  # Only a result tells an attribute from a key.

    def __call__(self, result: Any) -> Any:
        try:
            return self._follow(result)[0]
        except (AttributeError, LookupError, TypeError):
            return None

    def expression_for(self, result: Any) -> str:
        """The code that reads this field of `result`. It raises if there is no such field."""
        return self._follow(result)[1]

    def _follow(self, value: Any) -> tuple[Any, str]:
        code = "result"
        for name in self._names:
            if isinstance(value, Mapping) and name in value:
                value, code = value[name], f"{code}[{name!r}]"
            elif name.removeprefix("-").isdecimal():
                value, code = value[int(name)], f"{code}[{int(name)}]"
            else:
                value, code = getattr(value, name), f"{code}.{name}"
        return value, code

    @property
    def _printed_as(self) -> str:
        """`SourceWriter` writes this in the printed tests."""
        return f"lambda result: {self.expression}"


def reader(option: str, text: str | None) -> Reader | None:
    if text is None:
        return None
    if ":" in text:
        return function_named(located(text)[0], f"function for {option}")
    return Field(text.split("."))


def require_readable(executor: Executor, prompt: str, given: Mapping[str, Reader | None]) -> None:
    for option, read in given.items():
        try:
            if isinstance(read, Field):
                _learn_expression(read, executor, prompt)
            elif read:
                _healthy_reading(read, executor, prompt)
        except Unreadable as error:
            raise startup.Unauditable(
                f"{option} cannot read a healthy result: {error}.",
                "Give a field, as in choices.0.message.content, or a function, as in app:text_of.",
                shows_shape=False,
            ) from None


def possible_tier_fields(executor: Executor, prompt: str) -> list[Field]:
    """The fields that name a tier in a healthy result. From now on they are read of each result."""
    names = _healthy_reading(_fields_that_name_a_tier, executor, prompt)
    fields = [Field([name]) for name in names.strings] if names else []
    for field in fields:
        _learn_expression(field, executor, prompt)
    executor.readers += fields
    return fields


def field_that_names_a_tier(possible: Sequence[Field], records: Sequence[Record]) -> Field | None:
    """The first of the possible fields that names a tier in every result of these histories."""
    results = [call.snapshot for record in records for call in record.calls if not has_failed(call)]
    for field in possible:
        if all(label_of(result.read(field), TIERS) in TIERS for result in results):
            return field
    return None


def _fields_that_name_a_tier(result: object) -> list[str]:
    if isinstance(result, Mapping):
        names = [key for key in result if isinstance(key, str)]
    else:
        names = [path for path, _ in leaves(result) if path.isidentifier()]
    if isinstance(result, tuple):
        names += map(str, range(len(result)))
    return [name for name in names if label_of(Snapshot(Field([name])(result)), TIERS) in TIERS]


def _learn_expression(field: Field, executor: Executor, prompt: str) -> None:
    if reading := _healthy_reading(field.expression_for, executor, prompt):
        field.expression = reading.text or ""


def _healthy_reading(read: Reader, executor: Executor, prompt: str) -> Snapshot | None:
    """What `read` gives for the result of a healthy call. None if that call fails."""
    executor.readers.append(read)
    try:
        calls = finish(executor.observe(Play(Scenario((Ask(prompt),))))).record.calls
    finally:
        executor.readers.pop()
    return calls[0].snapshot.read(read) if calls and not has_failed(calls[0]) else None
