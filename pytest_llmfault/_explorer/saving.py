"""Keeps failing scenarios in Hypothesis's example database, to be played first next time."""

import ast
import json
import os
from collections.abc import Iterable
from dataclasses import fields
from typing import Any, get_args

import hypothesis

from pytest_llmfault._model.catalogue import KINDS
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.messages import ToolCall
from pytest_llmfault._model.scenarios import Action, Scenario

_ACTIONS = {kind.__name__: kind for kind in get_args(Action)}


class Saved:
    """The scenarios saved for one application in the current test."""

    def __init__(self, settings: hypothesis.settings, subject: str) -> None:
        self._database = settings.database
        self._reuses = hypothesis.Phase.reuse in settings.phases
        test = os.environ.get("PYTEST_CURRENT_TEST", "")
        self._key = ascii(("pytest-llmfault", test, subject.split(":"))).encode()

    def fetch(self) -> list[Scenario]:
        if self._database is None or not self._reuses:
            return []
        return [each for each in map(_decode, sorted(self._database.fetch(self._key))) if each]

    def replace(self, scenarios: Iterable[Scenario]) -> None:
        if self._database is None:
            return
        old, new = set(self._database.fetch(self._key)), set(map(_encode, scenarios))
        for value in old - new:
            self._database.delete(self._key, value)
        for value in new - old:
            self._database.save(self._key, value)


def _encode(scenario: Scenario) -> bytes:
    actions = [
        [type(action).__name__, *(getattr(action, field.name) for field in fields(action))]
        for action in scenario.actions
    ]
    return json.dumps([scenario.seed, actions], default=_as_data).encode()


def _as_data(value: Fault | ToolCall) -> dict[str, str]:
    if isinstance(value, ToolCall):
        return {"tool": value.name, "arguments": json.dumps(value.arguments)}
    return {"fault": repr(value)}


def _from_data(data: dict[str, str]) -> Fault | ToolCall:
    if "tool" in data:
        return ToolCall(data["tool"], json.loads(data["arguments"]))
    return _fault(data["fault"])


def _decode(value: bytes) -> Scenario | None:
    try:
        seed, actions = json.loads(value, object_hook=_from_data)
        return Scenario(tuple(_ACTIONS[name](*map(_frozen, rest)) for name, *rest in actions), seed)
    except (LookupError, SyntaxError, TypeError, ValueError):
        return None  # another version wrote it, and the database is only a cache


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _fault(source: str) -> Fault:
    match ast.parse(source, mode="eval").body:
        case ast.Call(ast.Attribute(attr=kind), args, keywords):
            named = {str(each.arg): ast.literal_eval(each.value) for each in keywords}
            return KINDS[kind](*map(ast.literal_eval, args), **named)
    raise ValueError(source)
