"""Gives the application the dummy keys that it needs, and no others.

A key that the application only checks for may send it to another provider, or turn on a feature
that needs more settings. So it starts with the user's own keys, or else with OpenAI's alone. Any
other is made up at the moment when a lookup shows that it is needed.
"""

import os
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from unittest import mock

from pytest_llmfault._model.keys import DUMMY_KEY, KEY_VARIABLES
from pytest_llmfault._model.libraries import LIBRARIES, library_named
from pytest_llmfault._model.owners import Owner, Owners
from pytest_llmfault._safety import secrets
from pytest_llmfault._simulation.forking.shared_state import kept_for_the_process
from pytest_llmfault._transports.patches import active_provider

KEY_NAME = re.compile(r"(?:[A-Z][A-Z0-9]*_)+(?:KEY|APIKEY|TOKEN|SECRET)")

_FIRST_CHOICE = "OPENAI_API_KEY"
_NEEDS_AN_ENDPOINT = "AZURE_OPENAI_API_KEY"
_PREFIXES = dict(pair for library in LIBRARIES.values() for pair in library.key_prefixes)


def dummy_for(name: str) -> str:
    return _PREFIXES.get(name, "") + DUMMY_KEY


@dataclass
class Keys:
    """How the environment differs from a test's, which has a dummy key for every provider."""

    withheld: frozenset[str] = frozenset()  # providers' dummies that have been taken out
    added: tuple[str, ...] = ()  # set from the start, since a healthy call was seen to need them
    # Each key that was looked up in vain, in order, and whether by the user's own code.
    missed: dict[str, bool] = field(default_factory=dict)
    lookups: int = 0  # how often a dummy has been read
    is_read_at_import: bool = False

    @property
    def spare(self) -> list[str]:
        """The providers' keys that are unset, and that need no other setting beside them."""
        return sorted(self.withheld - {*self.added, _NEEDS_AN_ENDPOINT})

    @property
    def left_unset(self) -> list[str]:
        """The providers' keys that the user's code has looked for and done without."""
        return [name for name in self.spare if self.missed.get(name)]

    def notes(self, given: Collection[str]) -> Iterator[str]:
        """`given` are the keys that lookups got."""
        for name in self.left_unset:
            if name not in given:
                yield (
                    f"{name} was left unset, since the application works without it. To audit what "
                    f"it turns on, pass --env {name}=dummy."
                )
        for name in self._unusual(given):
            yield f"{name} was given a dummy value, since the application needs one."

    def lines_for_a_test(self, given: Collection[str]) -> list[str]:
        lines = [f"monkeypatch.setenv({n!r}, {dummy_for(n)!r})" for n in self._unusual(given)]
        unwanted = sorted(_named_by_the_user(self.withheld - {*self.added, *given}, self.missed))
        return lines + [f"monkeypatch.delenv({name!r}, raising=False)" for name in unwanted]

    def _unusual(self, given: Collection[str]) -> list[str]:
        return sorted({*self.added, *given} - self.withheld)

    def add(self, names: Collection[str]) -> None:
        self.added += tuple(names)
        os.environ.update({name: dummy_for(name) for name in names})

    def answer(self, name: str, asker: Owner, method: str) -> str | None:
        """The value for an unset key. `method` is "get", "__contains__" or "__getitem__"."""
        provider = active_provider()
        if provider is None or asker.role in ("ours", "plumbing", "standard library"):
            return None
        # A command runs in a fork of its own, from which only the provider's state comes back.
        self.missed = provider.outside.missed_keys | self.missed
        if not self._is_needed(name, asker, method, has_asked=bool(provider.journal.attempts)):
            self.missed.setdefault(name, asker.is_the_users)
            self.missed[name] |= asker.is_the_users and name in self.withheld
            provider.outside.missed_keys[name] = self.missed[name]
            return None
        provider.outside.given_keys[name] = None
        self.lookups += 1
        return dummy_for(name)

    def _is_needed(self, name: str, asker: Owner, method: str, *, has_asked: bool) -> bool:
        # Once a model has been asked the provider is chosen, and a new key is for a tool or a
        # fallback. One that was missed before stays unset, or the next call would choose anew.
        if asker.is_the_users:
            is_late = has_asked and name not in self.missed
            return method == "__getitem__" or (is_late and name != _NEEDS_AN_ENDPOINT)
        # python-dotenv asks whether a variable is set in order to leave it alone.
        if method == "__contains__" and not library_named(asker.package).sends_keys:
            return False
        is_late = has_asked and self.missed.get(name, True)  # The user's code chose nothing here.
        return name in self.withheld or (is_late and name.endswith("_API_KEY"))


@contextmanager
def keys_on_demand() -> Iterator[Keys]:
    """To be entered in a running simulation, which has set a dummy key for every provider."""
    secrets.note_env_files()
    dummies = {names[0] for names in KEY_VARIABLES if os.environ.get(names[0]) == DUMMY_KEY}
    # A dummy stays in place of a key in `.env`, which then is not even loaded.
    in_files = set(secrets.in_env_files().values())
    chosen = {names[0] for names in KEY_VARIABLES if names[0] not in dummies or in_files & {*names}}
    if os.environ.get("AZURE_OPENAI_ENDPOINT"):
        chosen.add(_NEEDS_AN_ENDPOINT)
    keys = Keys(frozenset(dummies - (chosen or {_FIRST_CHOICE})))
    for name in keys.withheld:
        del os.environ[name]
    kept_for_the_process.append(keys)  # A command looks its keys up in a fork.
    try:
        with _answering_lookups(keys):
            yield keys
    finally:
        kept_for_the_process.remove(keys)
        for name in keys.added:
            os.environ.pop(name, None)
        os.environ.update(dict.fromkeys(keys.withheld, DUMMY_KEY))


@contextmanager
def _answering_lookups(keys: Keys) -> Iterator[None]:
    """The environment itself is not changed, so no scenario leaves a key behind for the next."""
    original = type(os.environ).__getitem__

    def look_up(environment: Any, name: Any) -> Any:
        try:
            found = original(environment, name)
        except KeyError:
            if not (isinstance(name, str) and KEY_NAME.fullmatch(name)):
                raise
            frame, method = _caller(sys._getframe(1))
            if method not in ("get", "__contains__", "__getitem__"):  # It is about to change it.
                raise
            value = keys.answer(name, Owners().of(frame.f_code.co_filename), method)
            if value is None:
                raise
            return value
        if found == DUMMY_KEY:
            keys.lookups += 1
        return found

    with mock.patch.object(type(os.environ), "__getitem__", look_up):
        yield


def _caller(frame: FrameType) -> tuple[FrameType, str]:
    """Who looks a variable up, and by which method of the environment."""
    methods = []
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        methods.append(frame.f_code.co_name)
        frame = frame.f_back
    return frame, methods[0] if methods else "__getitem__"


def _named_by_the_user(names: Collection[str], missed: dict[str, bool]) -> set[str]:
    """Settings may copy the whole environment, so their fields count as well as lookups."""
    named = {name for name, is_the_users in missed.items() if is_the_users}
    for module in list(sys.modules.values()):
        variables = getattr(module, "__dict__", {})
        if Owners().of(variables.get("__file__") or "").is_the_users:
            for kind in [each for each in variables.values() if issubclass(type(each), type)]:
                # A built-in class, such as that of modules, has a descriptor under this name.
                if isinstance(fields := vars(kind).get("__annotations__"), dict):
                    named.update(map(str.upper, fields))
    return named.intersection(names)
