"""Leaves the application just the dummy keys that it needs.

A missing key stops the application. But a key that it only checks for, to choose a provider, may
send it to another provider than the one that it normally uses.
"""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

from pytest_llmfault._audit.loading import load
from pytest_llmfault._audit.loading.modules import reimporting
from pytest_llmfault._audit.loading.named import NamedSubject
from pytest_llmfault._explorer.executor import Executor
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.keys import DUMMY_KEY
from pytest_llmfault._model.libraries import LIBRARIES, library_named
from pytest_llmfault._model.owners import Owners
from pytest_llmfault._model.scenarios import Ask, Scenario
from pytest_llmfault._simulation.forking.children import ChildLost
from pytest_llmfault._simulation.forking.warming import FirstUses, Loaded, Warmer
from pytest_llmfault._simulation.forking.work import in_fork
from pytest_llmfault._simulation.simulation import Simulation
from pytest_llmfault._subjects.program import finish
from pytest_llmfault._subjects.subject import Conditions, Play

_KEY = re.compile(r"[A-Z][A-Z0-9_]*_(API_KEY|TOKEN)")
_PREFIXES = dict(pair for library in LIBRARIES.values() for pair in library.key_prefixes)
_MOST_ADDED = 6


@dataclass
class Lookups:
    """The key variables that were looked up, in order, and by whom."""

    names: list[str] = field(default_factory=list)
    by_sdks: set[str] = field(default_factory=set)
    by_others: set[str] = field(default_factory=set)

    def add(self, later: "Lookups") -> None:
        self.names += later.names
        self.by_sdks |= later.by_sdks
        self.by_others |= later.by_others


@dataclass(frozen=True)
class Keys:
    """How the environment must differ from the usual dummy keys."""

    added: tuple[str, ...] = ()
    withheld: tuple[str, ...] = ()

    @property
    def values(self) -> dict[str, str]:
        return {name: _PREFIXES.get(name, "") + DUMMY_KEY for name in self.added}

    @contextmanager
    def applied(self, module: str) -> Iterator[None]:
        """The application is imported anew under other keys, since it may read them as it loads."""
        withheld = {name: os.environ.pop(name) for name in self.withheld if name in os.environ}
        before = {name: os.environ.get(name) for name in self.added}
        os.environ.update(self.values)
        try:
            with reimporting(module) if self != Keys() else nullcontext():
                yield
        finally:
            for name in self.added:
                os.environ.pop(name, None)
            os.environ.update(withheld | {k: v for k, v in before.items() if v is not None})


@contextmanager
def watching(seen: Lookups) -> Iterator[None]:
    """Notes in `seen` each key that is looked up in the environment."""
    original = type(os.environ).__getitem__

    def look_up(environment: Any, name: Any) -> Any:
        if isinstance(name, str) and _KEY.fullmatch(name):
            frame: Any = sys._getframe(1)
            while frame.f_globals.get("__name__") in ("os", "collections.abc"):
                frame = frame.f_back
            owner = Owners().of(frame.f_code.co_filename)
            if owner.role != "ours":
                seen.names.append(name)
                if owner.role == "sdk" or library_named(owner.package).sends_keys:
                    seen.by_sdks.add(name)
                else:
                    seen.by_others.add(name)
        return original(environment, name)

    with mock.patch.object(type(os.environ), "__getitem__", look_up):
        yield


def settle(simulation: Simulation, named: NamedSubject, prompt: str, at_import: Lookups) -> Keys:
    """Finds the keys by trial, each in a fork."""
    warmer = Warmer()

    def route(keys: Keys, seen: Lookups) -> set[str]:
        """The providers that a healthy call asks. Empty if the call fails before any answers."""
        try:
            trial = in_fork(simulation, lambda: _try(simulation, named, prompt, keys))
        except ChildLost:
            return set()  # The first scenario will be lost in the same way, and say where.
        seen.add(trial.lookups)
        warmer.warm(trial.first_uses, trial.attempts)
        return {attempt.provider for attempt in trial.attempts}

    keys, seen = Keys(), at_import
    providers = route(keys, seen)
    while not providers and len(keys.added) < _MOST_ADDED:
        unset = (name for name in seen.names if not os.environ.get(name))
        if not (missing := [name for name in unset if name not in keys.added]):
            return keys
        keys, seen = Keys((*keys.added, missing[-1])), Lookups()
        providers = route(keys, seen)
    if providers:
        # The last key made the call work. The ones that were tried before it may be needless.
        for name in keys.added[:-1]:
            fewer = Keys(tuple(other for other in keys.added if other != name))
            if route(fewer, Lookups()):
                keys = fewer
    return _without_optional(keys, providers, seen, route)


class _Trial(NamedTuple):
    attempts: Sequence[Attempt]  # of a call that worked, or that failed only for a bad request
    lookups: Lookups
    first_uses: FirstUses


def _try(simulation: Simulation, named: NamedSubject, prompt: str, keys: Keys) -> _Trial:
    attempts: Sequence[Attempt] = ()
    seen = Lookups()
    with keys.applied(named.module):
        loaded = Loaded()
        with suppress(Exception, SystemExit), watching(seen):
            with Executor(load(named), Conditions(simulation)) as executor:
                record = finish(executor.observe(Play(Scenario((Ask(prompt),))))).record
            if not record.calls[-1].raised or any(attempt.defect for attempt in record.attempts):
                attempts = record.attempts
        return _Trial(attempts, seen, loaded.take_new(simulation.provider.sources))


def _without_optional(
    keys: Keys, providers: set[str], seen: Lookups, route: Callable[[Keys, Lookups], set[str]]
) -> Keys:
    """Withholds each optional key.

    A key is optional if, without it, a call still works, goes to another provider, and no SDK
    looks for the key.
    """
    for name in dict.fromkeys(seen.names):
        is_ours = os.environ.get(name) == DUMMY_KEY and name not in keys.withheld
        is_used = name.lower().startswith(tuple(providers))
        if not is_ours or not is_used or name not in seen.by_others:
            continue
        fewer, then = Keys(keys.added, (*keys.withheld, name)), Lookups()
        others = route(fewer, then)
        if others and others != providers and name not in then.by_sdks:
            return _without_optional(fewer, others, then, route)
    return keys
