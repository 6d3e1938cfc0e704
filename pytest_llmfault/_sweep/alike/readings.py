"""What the lines of a footprint read, and whether two situations agree on it."""

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from pytest_llmfault._provider.source_facts import parsed_module
from pytest_llmfault._sweep.alike.situations import Place, Situation, WaitingLine
from pytest_llmfault._sweep.alike.statements import Extent, uses_in
from pytest_llmfault._sweep.alike.values import Digest

# With these the standard library reads what no variable holds: files, databases, computed names.
_UNSEEN_SOURCES = frozenset(
    {"open", "read_text", "read_bytes", "exists", "is_file", "isfile", "is_dir", "isdir", "stat"}
    | {"listdir", "scandir", "iterdir", "glob", "connect", "globals", "locals", "eval", "exec"}
    | {"import_module", "getattr"}
)


class ValueRead(NamedTuple):
    key: Hashable  # of `Situation.values`
    extent: Extent = "whole"
    ignores_prompt: bool = False


# It stands for anything whose value a situation does not hold, and so no two agree on it.
UNKNOWN = ValueRead(None)


def read_by_lines(
    earlier: Iterable[Place], later: Iterable[Place], situation: Situation
) -> Iterator[ValueRead]:
    """`earlier` and `later` are lines of calls that began before the fault, and after it."""
    callees = {caller.place: caller.callees for caller in situation.callers}
    for places, is_earlier in (earlier, True), (later, False):
        for place in places:
            # A line that sends the request again may hand the prompt on, whatever it says.
            for reading in _read_by(place, callees.get(place, frozenset())):
                if not isinstance(reading.key, tuple):
                    yield reading
                elif is_earlier:
                    yield reading if place.code in situation.unfinished else UNKNOWN
                # A later call's variables come from what other lines read. But to call a method
                # is to read only its name, and it may hand the whole object on, as to `asdict`.
                elif reading.extent == "whole" and _is_self(reading, place):
                    yield UNKNOWN


def read_by_callers(callers: Iterable[WaitingLine]) -> Iterator[ValueRead]:
    """What is left of the lines that wait for the request. They have passed their arguments on."""
    for caller in callers:
        readings = _read_by(caller.place, caller.callees)
        yield from (reading for reading in readings if not reading.ignores_prompt)


def agree(reading: ValueRead, one: Situation, other: Situation) -> bool:
    ours, theirs = (
        [_seen(digest, reading) for digest in situation.values.get(reading.key, ())]
        for situation in (one, other)
    )
    return reading != UNKNOWN and ours == theirs


def _read_by(place: Place, callees: frozenset[str]) -> Iterator[ValueRead]:
    code = place.code
    uses = uses_in(parsed_module(code.co_filename), place.line, callees)
    if uses is None:
        yield UNKNOWN
        return
    variables = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    for use in uses:
        is_local = not use.is_attribute and use.name in variables
        if not is_local and use.name in _UNSEEN_SOURCES and not use.is_passed_on:
            yield UNKNOWN
        name = _mangled(use.name, code.co_qualname)
        yield ValueRead((code, name) if is_local else name, use.extent, use.is_passed_on)


def _is_self(reading: ValueRead, place: Place) -> bool:
    code = place.code
    is_method = code.co_qualname.split(".")[-2:-1] not in ([], ["<locals>"])
    return is_method and code.co_argcount > 0 and reading.key == (code, code.co_varnames[0])


def _mangled(name: str, function: str) -> str:
    """Inside a class, Python renames `__private` to `_Class__private`."""
    if not name.startswith("__") or name.endswith("__"):
        return name
    scopes = (scope.split(".")[:-1] for scope in reversed(function.split(".<locals>.")))
    classes = next(filter(None, scopes), None)
    return f"_{classes[-1].lstrip('_')}{name}" if classes else name


def _seen(digest: Digest, reading: ValueRead) -> int:
    if reading.extent == "size" or (reading.extent == "attributes" and digest.is_the_users):
        return digest.outline
    return digest.without_prompt if reading.ignores_prompt else digest.exact
