"""Makes up a value that fits a JSON schema.

The libraries that do so draw from the global `random` or from Hypothesis, which belong to the
test, and take milliseconds. This takes the plainest value that fits.
"""

import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import chain, count
from typing import Any
from urllib.parse import unquote

from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.markers import MOST_PARTS, Marker
from pytest_llmfault._wire import strings
from pytest_llmfault._wire.documents import Json

_References = tuple[str, ...]  # the references that are being followed

_UNSUPPORTED = ("not", "if", "contains", "dependentSchemas")
_MAX_VALUES = 20_000
# Optional values are left out past this many references, because types that refer to each other
# would otherwise unfold in every order.
_FULL_DEPTH = 3
_HIGH_NUMBER = 10
_IMPLIED_TYPES = {
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "prefixItems", "minItems"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_TIGHTEST: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(("minimum", "exclusiveMinimum", "minLength", "minItems"), max),
    **dict.fromkeys(("maximum", "exclusiveMaximum", "maxLength", "maxItems"), min),
    "required": lambda first, second: [*first, *second],
    "allOf": lambda first, second: [*first, *second],
    "enum": lambda first, second: [value for value in first if value in second],
}


class _Unfit(Exception):
    """No value was found. The message says for what."""


class _TooManyValues(Exception):
    """The value has too many parts. A value that leaves out optional parts may still fit."""


class Choices:
    """Picks an option wherever a schema leaves a choice. Beyond `picks`, that is the plainest."""

    def __init__(self, picks: Sequence[int] = ()) -> None:
        self._picks = picks
        self.options: list[int] = []  # how many each choice has had, in the order that they came
        self.named: set[int] = set()  # the choices whose options the schema lists

    def pick(self, options: int, *, is_named: bool = False) -> int:
        if options < 2:
            return 0
        index = len(self.options)
        self.options.append(options)
        if is_named:
            self.named.add(index)
        return self._picks[index] % options if index < len(self._picks) else 0


def example(
    schema: Mapping[str, Any], what: str, stamp: str | None, choices: Choices | None = None
) -> Any:
    """With a `stamp`, free strings hold its markers. Without, optional fields are left out."""
    choices = choices or Choices()
    try:
        for depth in range(_FULL_DEPTH, -1, -1):
            with suppress(_TooManyValues):
                choices.options.clear()
                return _Maker(schema, stamp, depth, choices).make(schema, (), 0)
        problem = f"it needs more than {_MAX_VALUES} values"
    except (_Unfit, RecursionError) as error:
        problem = str(error)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        problem = f"the schema is not valid ({error!r})"
    raise HarnessError(
        f"Cannot make up a value for the JSON schema of {what}: {problem}. "
        "Give the reply yourself, with llmfault.reply(...)."
    )


class _Maker:
    def __init__(
        self, root: Mapping[str, Any], stamp: str | None, depth: int, choices: Choices
    ) -> None:
        self._choices = choices
        self._depth = depth
        self._root = root
        self._stamp = stamp
        self._markers = count()
        self._made = 0

    def make(self, given: Any, path: _References, nth: int) -> Any:
        """The `nth` value that fits: where there are several, each `nth` gives another."""
        self._made += 1
        if self._made > _MAX_VALUES:
            raise _TooManyValues
        schema = _plain(given)
        if "$ref" in schema:
            reference = schema.pop("$ref")
            if reference in path:
                raise _Unfit(f"{reference} contains itself without end")
            return self.make(_both(self._resolve(reference), schema), (*path, reference), nth)
        if parts := schema.pop("allOf", None):
            return self._make_all(parts, schema, path, nth)
        if branches := schema.pop("anyOf", None) or schema.pop("oneOf", None):
            deep = len(path) > self._depth
            # Null comes last, except in a deeply nested value, where it ends the recursion.
            ordered = sorted(branches, key=lambda b: (_types(_plain(b)) == ["null"]) != deep)
            is_union = sum(_types(_plain(branch)) != ["null"] for branch in branches) > 1
            ordered.insert(0, ordered.pop(self._choices.pick(len(ordered), is_named=is_union)))
            return self._first((_both(branch, schema) for branch in ordered), path, nth)
        if "const" in schema:
            return schema["const"]
        if "enum" in schema:
            return _pick(schema, nth + self._choices.pick(len(schema["enum"]), is_named=True))
        kinds = sorted(_types(schema), key=lambda kind: kind == "null")
        if len(kinds) > 1:
            single = (schema | {"type": kind, "nullable": False} for kind in kinds)
            return self._first(single, path, nth)
        return self._make_typed(kinds[0], schema, path, nth)

    def _make_all(self, parts: list[Any], schema: Json, path: _References, nth: int) -> Any:
        first, *others = map(_plain, parts)
        if reference := first.pop("$ref", None):
            if reference in path:
                raise _Unfit(f"{reference} contains itself without end")
            first, path = _both(self._resolve(reference), first), (*path, reference)
        return self.make(_both(first, schema | {"allOf": others}), path, nth)

    def _first(self, schemas: Iterable[Json], path: _References, nth: int) -> Any:
        problem = _Unfit("it offers nothing to choose")
        for schema in schemas:
            try:
                return self.make(schema, path, nth)
            except _Unfit as error:
                problem = error
        raise problem

    def _resolve(self, reference: str) -> Any:
        if not reference.startswith("#"):
            raise _Unfit(f"{reference} lies outside the schema")
        target: Any = self._root
        for step in reference.split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
        return target

    def _make_typed(self, kind: str, schema: Json, path: _References, nth: int) -> Any:
        if keyword := next((keyword for keyword in _UNSUPPORTED if keyword in schema), None):
            raise _Unfit(f"{keyword!r} is not supported")
        match kind:
            case "object":
                return self._object(schema, path, nth)
            case "array":
                return self._array(schema, path, nth)
            case "string":
                return self._string(schema, nth)
            case "integer" | "number":
                return self._number(schema, nth, whole=kind == "integer")
            case "boolean":
                return (nth + self._choices.pick(2, is_named=True)) % 2 == 0
            case "null":
                return None
        raise _Unfit(f"{kind!r} is not a type")

    def _object(self, schema: Json, path: _References, nth: int) -> Json:
        fields, required = schema.get("properties") or {}, schema.get("required") or ()
        others = schema.get("additionalProperties", True)
        least, most = (
            int(schema.get("minProperties", 0)),
            int(schema.get("maxProperties", sys.maxsize)),
        )
        value = {}
        room = most - len(set(required))
        for name in dict.fromkeys([*fields, *required]):
            if name in required:
                value[name] = self.make(fields.get(name, others), path, nth)
            elif room > 0 and (least or (self._stamp and len(path) <= self._depth)):
                try:
                    value[name] = self.make(fields[name], path, nth)
                    room -= 1
                except _Unfit:
                    continue
        names = {"type": "string", **_plain(schema.get("propertyNames", True))}
        if patterns := schema.get("patternProperties", {}).items():
            pattern, others = next(iter(patterns))
            names |= {"pattern": pattern}
        for number in range(least - len(value)):
            value[self.make(names, path, number)] = self.make(others, path, nth)
        if not least <= len(value) <= most:
            raise _Unfit(f"no object was found with {least} to {most} properties")
        return value

    def _array(self, schema: Json, path: _References, nth: int) -> list[Any]:
        fixed, rest = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(rest, list):  # a tuple, as drafts before 2020 wrote it
            fixed, rest = rest, schema.get("additionalItems", True)
        least, most = int(schema.get("minItems", 0)), int(schema.get("maxItems", sys.maxsize))
        unique = schema.get("uniqueItems")
        items: list[Any] = []
        wanted = 1 if len(path) <= self._depth else 0  # A deeply nested array may stay empty.
        if wanted and not least and self._stamp:
            wanted -= self._choices.pick(2)
        for index in range(min(most, max(least, len(fixed), wanted))):
            try:
                item = self.make(fixed[index] if index < len(fixed) else rest, path, nth + index)
                if unique and item in items:
                    raise _Unfit(f"fewer than {least} different items were found")
            except _Unfit:
                if index < least:
                    raise
                break
            items.append(item)
        if len(items) < least:
            raise _Unfit("minItems is above maxItems")
        return items

    def _number(self, schema: Json, nth: int, *, whole: bool) -> int | float:
        """A program may compare a score with a threshold, or use a number as an index."""
        numbers = [_number(schema, nth, whole=whole)]
        for wanted in (schema.get("maximum", _HIGH_NUMBER), 0) if self._stamp else ():
            with suppress(_Unfit):
                only = _both(schema, {"minimum": wanted, "maximum": wanted})
                numbers.append(_number(only, 0, whole=whole))
        numbers = list(dict.fromkeys(numbers))
        return numbers[self._choices.pick(len(numbers))]

    def _string(self, schema: Json, nth: int) -> str:
        suggested = strings.suggested(schema)
        if pick := self._choices.pick(1 + len(suggested), is_named=True):
            return suggested[pick - 1]
        free = f"simulated{nth or ''}"
        if self._stamp and (part := next(self._markers)) < MOST_PARTS:
            free = str(Marker(self._stamp, part))
        text = strings.fitting(schema, free, nth)
        if text is None:
            rules = {key: schema[key] for key in strings.KEYWORDS if key in schema}
            raise _Unfit(f"no string was found for {rules}")
        return text


def _plain(schema: Any) -> Json:
    """A copy of a schema, as an object, with the rules that its description holds."""
    if schema is False:
        raise _Unfit("it allows no value")
    if schema is True:
        return {}
    rules = {_KEYWORDS.get(key, key): value for key, value in schema.items()}
    return strings.described_rules(rules.get("description")) | rules


# Gemini's SDK may write keywords in snake_case.
_KEYWORDS = {
    "any_of": "anyOf",
    "min_items": "minItems",
    "max_items": "maxItems",
    "min_length": "minLength",
    "max_length": "maxLength",
    "min_properties": "minProperties",
    "max_properties": "maxProperties",
    "additional_properties": "additionalProperties",
}


def _both(first: Any, second: Json) -> Json:
    """One schema with the rules of two."""
    rules = _plain(first)
    for key, value in second.items():
        if key not in rules:
            rules[key] = value
        elif key in _TIGHTEST:
            rules[key] = _TIGHTEST[key](rules[key], value)
        elif key == "properties":
            shared = {n: {"allOf": [rules[key][n], value[n]]} for n in value if n in rules[key]}
            rules[key] = rules[key] | value | shared
        elif key == "type":
            rules[key] = _shared_types(_types(rules), _types(second))
    return rules


def _shared_types(first: list[str], second: list[str]) -> list[str]:
    def allows(kinds: list[str], kind: str) -> bool:
        return kind in kinds or (kind == "integer" and "number" in kinds)

    return [k for k in dict.fromkeys(first + second) if allows(first, k) and allows(second, k)]


def _types(schema: Json) -> list[str]:
    given = schema.get("type")
    if given is None:
        implied = (k for k, keys in _IMPLIED_TYPES.items() if any(key in schema for key in keys))
        given = next(implied, "string")
    if isinstance(given, str):
        given = [given]
    kinds = [kind.lower() for kind in given]
    return [*kinds, "null"] if schema.get("nullable") else kinds or ["nothing"]


def _pick(schema: Json, nth: int) -> Any:
    values = [value for value in schema["enum"] if value is not None] or schema["enum"]
    if not values:
        raise _Unfit("its enum is empty")
    value = values[nth % len(values)]
    # Gemini lists the values of every enum as strings.
    return int(value) if schema.get("type") == "INTEGER" else value


def _number(schema: Json, nth: int, *, whole: bool) -> int | float:
    low, high = _bounds(schema, "minimum"), _bounds(schema, "maximum")

    def fits(value: Fraction) -> bool:
        above = all(value > bound or (value == bound and not open_) for bound, open_ in low)
        return above and all(value < b or (value == b and not open_) for b, open_ in high)

    step = Fraction(str(schema.get("multipleOf", 1)))
    step = Fraction(step.numerator) if whole else step
    start = min([max([Fraction(1), *(bound for bound, _ in low)]), *(bound for bound, _ in high)])
    nearest = math.ceil(start / step)
    # Bounds may exclude the nearest multiple, so a few more than `nth` are tried on each side.
    offsets = chain(range(nth + 2), range(-1, -nth - 3, -1))
    values = [step * (nearest + offset) for offset in offsets]
    if low and high and not whole and "multipleOf" not in schema:
        bottom, top = max(low)[0], min(high)[0]
        values += [bottom + (top - bottom) / share for share in range(2, nth + 3)]
    fitting = list(dict.fromkeys(filter(fits, values)))
    if not fitting:
        raise _Unfit("no number lies within its bounds")
    value = fitting[nth % len(fitting)]
    return int(value) if whole else float(value)


def _bounds(schema: Json, side: str) -> list[tuple[Fraction, bool]]:
    """The limits on one side, each with whether it is itself excluded."""
    closed, open_ = schema.get(side), schema.get(f"exclusive{side.title()}")
    given = [(closed, open_)] if isinstance(open_, bool) else [(closed, False), (open_, True)]
    return [(Fraction(str(bound)), excluded) for bound, excluded in given if bound is not None]
