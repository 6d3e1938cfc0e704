"""Reads the `[[tool.llmfault.audit]]` tables of pyproject.toml."""

import difflib
import json
import os
import re
import shlex
import tomllib
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pytest_llmfault._cli.audit_options import OPTIONS, Option
from pytest_llmfault._cli.console import UsageError
from pytest_llmfault._model.messages import ToolCall
from pytest_llmfault._model.reply_rules import ReplyRule
from pytest_llmfault._model.validation import check_choice
from pytest_llmfault._provider.services import Service, Services
from pytest_llmfault._provider.sites import Sources

T = TypeVar("T")

FILE_NAME = "pyproject.toml"
_MOST_BYTES = 1_000_000
_OPTIONS = {option.name: option for option in OPTIONS}
_SUBTABLES = ("replies", "services")
_TYPE_NAMES = {bool: "true or false", str: "a string", list: "a list", dict: "a table"}


@dataclass(frozen=True)
class AuditTable:
    place: str  # where it is, for messages
    values: Mapping[str, Any]  # as the command line would give them


@dataclass(frozen=True)
class Pyproject:
    folder: Path
    tables: list[AuditTable] = field(default_factory=list)
    document: Mapping[str, Any] = field(default_factory=dict)
    # Replies and services that stand under no audit's heading, and so are for any subject.
    for_any_subject: Mapping[str, Any] = field(default_factory=dict)

    def console_scripts(self) -> dict[str, str]:
        """Each command's name, with the `module:function` that it runs."""
        found: dict[str, str] = {}
        for owner in self.document.get("project"), self.document.get("tool", {}).get("poetry"):
            match owner:
                case {"scripts": dict(scripts)}:
                    found |= {name: each for name, each in scripts.items() if isinstance(each, str)}
        return found


def nearest(*, is_needed: bool) -> Pyproject:
    """The file in the working folder, or else the nearest one above it.

    Unless it `is_needed`, a file that has nothing to say to us does not have to be valid.
    """
    here = Path.cwd()
    folder = next((each for each in (here, *here.parents) if (each / FILE_NAME).is_file()), None)
    if folder is None:
        return Pyproject(here)
    name = os.path.relpath(folder / FILE_NAME)
    with open(name, "rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if not is_needed and b"llmfault" not in data.replace(b"\0", b"") and len(data) <= _MOST_BYTES:
        return Pyproject(folder)
    try:
        document = _parsed(data)
        entries = _audit_entries(document)
    except ValueError as error:
        raise UsageError(f"{name}: {error}") from None
    places = (f"{name}, [[tool.llmfault.audit]] table {n}" for n in range(1, len(entries) + 1))
    tables = list(map(_table, places, entries))
    if len(tables) == 1 and _has_only_subtables(tables[0].values):
        return Pyproject(folder, [], document, tables[0].values)
    for table in tables:
        if bool(table.values.get("subject")) == bool(table.values.get("argv")):
            raise UsageError(f"{table.place}: it needs one of the keys 'subject' and 'command'.")
    return Pyproject(folder, tables, document)


def _has_only_subtables(values: Mapping[str, Any]) -> bool:
    return bool(values) and values.keys() <= set(_SUBTABLES)


def _parsed(data: bytes) -> dict[str, Any]:
    if len(data) > _MOST_BYTES:
        raise ValueError(f"it is larger than the limit of {_MOST_BYTES // 1_000_000} MB.")
    if b"\0" in data:
        raise ValueError("it holds zero bytes, as UTF-16 does. Save it as UTF-8.")
    if re.search(rb"^<{7} ", data, re.MULTILINE):
        raise ValueError("it holds an unresolved merge conflict.")
    try:
        text = data.decode("utf-8-sig")
        return tomllib.loads(text)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8 text. Save the file as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"it is not valid TOML: {error}.{_odd_character(text, error)}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply.") from None


def _odd_character(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Names the character at the error if it is hard to see, as a typographic quote is."""
    if place := re.search(r"line (\d+), column (\d+)", str(error)):
        line = text.replace("\r\n", "\n").split("\n")[int(place[1]) - 1]
        character = line[int(place[2]) - 1 :][:1]
        if not (character.isascii() and character.isprintable()):
            return f" The character there is {unicodedata.name(character, repr(character))}."
    return ""


def _audit_entries(document: Mapping[str, Any]) -> list[Any]:
    tools = document.get("tool", {})
    if not isinstance(tools, dict):
        raise ValueError("'tool' must be a table.")
    for name in tools.keys() - {"llmfault"}:
        if difflib.get_close_matches(name.lower(), ["llmfault", "pytest-llmfault"], cutoff=0.85):
            raise ValueError(f"[tool.{name}] would be ignored. Did you mean [tool.llmfault]?")
    ours = tools.get("llmfault", {})
    if not isinstance(ours, dict):
        raise ValueError("write each audit under the heading [[tool.llmfault.audit]].")
    for key in ours:
        check_choice("key in [tool.llmfault]:", key, ["audit"])
    return _as_list(ours.get("audit", []))


def _table(place: str, entry: object) -> AuditTable:
    values: dict[str, Any] = {}
    try:
        for key, value in _keys_checked(
            entry, ["subject", "command", *_SUBTABLES, *_OPTIONS]
        ).items():
            with _within(f"key {key!r}"):
                if key == "subject":
                    values["subject"] = _typed(value, str)
                elif key == "command":
                    values["argv"] = _command(value)
                elif key == "replies":
                    values["replies"] = _reply_rules(value)
                elif key == "services":
                    values["services"] = _services(value)
                else:
                    values[_OPTIONS[key].attribute] = _option_value(_OPTIONS[key], value)
    except ValueError as error:
        raise UsageError(f"{place}: {error}") from None
    return AuditTable(place, values)


def _option_value(option: Option, value: Any) -> object:
    if option.metavar is None:
        return _typed(value, bool)
    if option.in_a_table in ("=", ":") and isinstance(value, dict):
        value = [
            f"{name}{option.in_a_table}{_pair_value(name, item)}" for name, item in value.items()
        ]
    if option.repeats:
        return [option.read(_typed(each, str)) for each in _as_list(value)]
    if option.in_a_table == "json" and isinstance(value, list | dict):
        value = _as_json(value)
    elif option.in_a_table == "number" and type(value) in (int, float):
        value = str(value)
    elif option.in_a_table == "number":
        raise ValueError("it must be a number.")
    return option.read(_typed(value, str))


def _pair_value(name: str, value: object) -> str:
    if isinstance(value, dict):
        raise ValueError(f"the name that begins with {name!r} has a dot, and needs quotes.")
    with _within(name):
        return json.dumps(value) if isinstance(value, int) else _typed(value, str)


def _command(value: Any) -> list[str]:
    if isinstance(value, str):
        return shlex.split(value)
    return [_typed(word, str) for word in _typed(value, list)]


def _reply_rules(value: object) -> list[ReplyRule]:
    rules = []
    for number, entry in enumerate(_as_list(value), 1):
        with _within(f"entry {number}"):
            rules.append(_reply_rule(_keys_checked(entry, ["when", "reply", "tool", "arguments"])))
    return rules


def _reply_rule(entry: Mapping[str, Any]) -> ReplyRule:
    if entry.keys() not in ({"when", "reply"}, {"when", "tool"}, {"when", "tool", "arguments"}):
        raise ValueError("it needs 'when', and either 'reply', or 'tool' and its 'arguments'.")
    with _within("key 'when'"):
        try:
            pattern = re.compile(_typed(entry["when"], str)).pattern
        except re.error as error:
            raise ValueError(f"it is not a regular expression: {error}.") from None
    if "reply" in entry:
        with _within("key 'reply'"):
            reply = entry["reply"]
            return pattern, (
                _as_json(reply) if isinstance(reply, dict | list) else _typed(reply, str),
            )
    with _within("key 'tool'"):
        tool = _typed(entry["tool"], str)
    with _within("key 'arguments'"):
        arguments = json.loads(_as_json(_typed(entry.get("arguments", {}), dict)))
    return pattern, (ToolCall(tool, arguments), None)  # After the call, the model answers.


def _services(value: object) -> list[Service]:
    services = Services(None, Sources())
    for number, entry in enumerate(_as_list(value), 1):
        with _within(f"entry {number}"):
            service = _service(_keys_checked(entry, ["name", "url", "reply"]))
            if service.name in services.declared:
                raise ValueError(f"there is a service called {service.name!r} already.")
            services.declare(service)
    return list(services.declared.values())


def _service(entry: Mapping[str, Any]) -> Service:
    if not entry.keys() >= {"name", "url"}:
        raise ValueError("it needs 'name', 'url' and 'reply'.")
    with _within("key 'reply'"):
        reply = json.loads(_as_json(entry.get("reply")))
    with _within("key 'url'"):
        url = _typed(entry["url"], str)
    service = Service.parse(entry["name"], url, reply)
    if reply is None and not service.is_loopback:
        raise ValueError("it needs 'reply', since only a server on this machine is contacted.")
    return service


def _keys_checked(entry: Any, known: Iterable[str]) -> Mapping[str, Any]:
    table: dict[str, Any] = _typed(entry, dict)
    for key in table:
        check_choice("key", key, known)
    return table


def _typed(value: Any, kind: type[T]) -> T:
    """The value is not repeated in the error, since it may be a secret."""
    if not isinstance(value, kind):
        raise ValueError(f"it must be {_TYPE_NAMES[kind]}.")
    if kind is str and "\0" in str(value):
        raise ValueError("it holds a zero byte.")
    return value


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError:
        raise ValueError("JSON has no dates or times. Put quotes around them.") from None


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
