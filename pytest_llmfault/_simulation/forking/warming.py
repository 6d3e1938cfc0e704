"""Does once, in the parent, the slow first-time work that every fork would repeat.

Only libraries and our own caches are warmed. None of the application's code runs, so its state
stays as it was.
"""

import asyncio
import importlib
import os
import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import reduce
from types import FunctionType
from typing import Any, NamedTuple
from unittest import mock

from pytest_llmfault import faults
from pytest_llmfault._model.code import Frame, SourceFacts
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.keys import DUMMY_KEY
from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.targets import Target
from pytest_llmfault._provider.sites import Sources, with_source
from pytest_llmfault._simulation.forking.slow_loads import SlowLoads
from pytest_llmfault._simulation.project import Project
from pytest_llmfault._simulation.simulation import Options, Simulation

# For each API: its SDK, the client's class, and the path to the method.
_METHODS = {
    "chat": ("openai", "OpenAI", "chat.completions.create"),
    "responses": ("openai", "OpenAI", "responses.create"),
    "embeddings": ("openai", "OpenAI", "embeddings.create"),
    "messages": ("anthropic", "Anthropic", "messages.create"),
}


class FirstUses(NamedTuple):
    """What a fork had to load, and the environment that it had by then."""

    modules: tuple[str, ...]  # only those of libraries
    environment: Mapping[str, str]
    patterns: tuple[tuple[str | bytes, int], ...]  # regular expressions, each with its flags
    slow_loads: SlowLoads


# What the forks of this process had to load, until it is warmed or passed on to the parent.
used_by_forks: list[FirstUses] = []


class Loaded:
    """What a fork has loaded so far."""

    def __init__(self) -> None:
        self._module_count = len(sys.modules)
        self._patterns = _compiled_patterns()
        self._slow_loads = SlowLoads.so_far()

    def take_new(self, sources: Sources) -> FirstUses:
        """What has been loaded since the last time, here or in forks of this process."""
        uses = [self.new(sources), *used_by_forks]
        used_by_forks.clear()
        self._module_count, self._patterns = len(sys.modules), _compiled_patterns()
        self._slow_loads = SlowLoads.so_far()
        return FirstUses(
            tuple(dict.fromkeys(name for each in uses for name in each.modules)),
            {name: value for each in uses for name, value in each.environment.items()},
            tuple({pattern for each in uses for pattern in each.patterns}),
            reduce(SlowLoads.with_those_of, (each.slow_loads for each in uses)),
        )

    def new(self, sources: Sources) -> FirstUses:
        modules = []
        if len(sys.modules) > self._module_count:
            for name, module in list(sys.modules.items())[self._module_count :]:
                # An entry under another name is an alias, which cannot be imported by itself.
                if module and vars(module).get("__name__") == name:
                    owner = sources.owners.of(vars(module).get("__file__") or "")
                    if not owner.is_the_users:
                        modules.append(name)
        slow_loads = SlowLoads.so_far().since(self._slow_loads)
        environment = dict(os.environ) if modules or slow_loads.vocabularies else {}
        patterns = tuple(_compiled_patterns() - self._patterns)
        return FirstUses(tuple(modules), environment, patterns, slow_loads)


def _compiled_patterns() -> set[tuple[str | bytes, int]]:
    keys = list(getattr(re, "_cache", ()))
    return {(pattern, flags) for kind, pattern, flags in keys if kind in (str, bytes)}


class Warmer:
    def __init__(self) -> None:
        self._sent: set[object] = set()
        self._tried: set[str] = set()
        self._paths: set[tuple[Frame, ...]] = set()

    def warm(self, first_uses: FirstUses, attempts: Sequence[Attempt]) -> None:
        modules = [name for name in first_uses.modules if name not in self._tried]
        self._tried.update(modules)
        if modules or any(first_uses.slow_loads):
            with mock.patch.dict(os.environ, first_uses.environment, clear=True):
                for name in modules:
                    with suppress(Exception):
                        importlib.import_module(name)
                first_uses.slow_loads.keep_ready()
        with warnings.catch_warnings(action="ignore"):
            for pattern, flags in first_uses.patterns:
                re.compile(pattern, flags)
        paths = {path for attempt in attempts for path in (attempt.path, attempt.reader_path)}
        for path in paths - self._paths:
            for frame in path:
                with_source(frame._replace(source=SourceFacts()))
        self._paths |= paths
        for request in (attempt.request for attempt in attempts):
            if request.api not in _METHODS:
                continue
            shape = request.api, request.stream, frozenset(request.body)
            if shape not in self._sent:
                self._sent.add(shape)
                _send(request)


def _send(request: Request) -> None:
    """Sends the request through clients of our own, since an SDK builds its types on first use."""
    sdk, client, path = _METHODS[request.api]
    if sdk not in sys.modules or asyncio._get_running_loop():
        return
    simulation = Simulation(Options(upstream="synthetic", allow_unfired=True), Project())
    simulation.inject([faults.ok(), faults.unavailable()] * 2, Target())
    simulation.start()
    try:
        for name in (client, f"Async{client}"):
            made = getattr(sys.modules[sdk], name)(api_key=DUMMY_KEY, max_retries=0)
            method: Any = reduce(getattr, path.split("."), made)
            if _is_the_sdks_own(method, sdk):
                for _ in range(2):  # The first gets a healthy reply, and the second an error.
                    simulation.caller.run(method, (), request.body)
    except Exception:
        pass  # The forks will only be slower.
    finally:
        simulation.stop()


def _is_the_sdks_own(method: Any, sdk: str) -> bool:
    """A tracer or a cache that has wrapped the method has state, which must not be touched."""
    function = getattr(method, "__func__", None)
    return type(function) is FunctionType and function.__globals__["__name__"].startswith(f"{sdk}.")
