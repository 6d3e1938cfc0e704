"""Reads a test's `llm_faults` markers."""

import inspect
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import pytest

from pytest_llmfault._harness.harness import LLMFault, simulation_of
from pytest_llmfault._model.plans import Plan
from pytest_llmfault._model.validation import check_choice
from pytest_llmfault._plugin.state import is_under_given

__tracebackhide__ = True

_OPTIONS = (*inspect.signature(LLMFault).parameters, "target", "settings")
_MISPLACED = {
    "times": "it in the fault, as in faults.rate_limit(times=2)",
    "retry_after": "it in the fault, as in faults.rate_limit(retry_after=30)",
    "max_examples": "settings=hypothesis.settings(max_examples=...)",
}


@dataclass
class Markers:
    folder: Path
    scripts: list[tuple[Sequence[Any], str | None]] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    strategies: list[Any] = field(default_factory=list)
    # The options that were given on the same markers as the strategies.
    beside_strategies: dict[str, object] = field(default_factory=dict)
    settings: Any = None
    seed: Any = None  # This is Hypothesis's seed, not the harness's.

    def adopt_decorators(self, test: dict[str, Any]) -> None:
        """Takes over @settings and @seed, which Hypothesis's plugin refuses without @given."""
        test.pop("_hypothesis_internal_settings_applied", None)
        if "_hypothesis_internal_use_seed" in test:
            test["_llmfault_seed"] = test.pop("_hypothesis_internal_use_seed")
        self.seed = test.get("_llmfault_seed")
        self.settings = self.settings or test.get("_hypothesis_internal_use_settings")

    def add(self, mark: pytest.Mark) -> None:
        for name in mark.kwargs:
            if name in _MISPLACED:
                raise ValueError(f"{name}= is no option of the marker: write {_MISPLACED[name]}.")
            check_choice("llm_faults option", name, _OPTIONS)
        options = dict(mark.kwargs)
        self.scripts.append((mark.args, options.pop("target", None)))
        self.settings = options.pop("settings", self.settings)
        self.options.update(options)
        if strategies := [entry for entry in mark.args if _is_strategy(entry)]:
            self.strategies += strategies
            self.beside_strategies.update(options)

    def harness(self, plans: Sequence[Plan] = ()) -> LLMFault:
        """Builds the test's harness, with `plans` in the places of the strategies."""
        options = dict(self.options)
        if options.get("cassette") is not None:
            options["cassette"] = self.folder / options["cassette"]
        harness = LLMFault(**options)
        keywords = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in self.beside_strategies.items()
        }
        simulation = simulation_of(harness)
        simulation.options = replace(simulation.options, marker_keywords=keywords)
        drawn = iter(plans)
        for entries, target in self.scripts:
            script = [next(drawn, Plan()) if _is_strategy(entry) else entry for entry in entries]
            harness.inject(*script, target=target)
        return harness


# The item's stash would keep the markers for the whole session, so only the latest are cached.
@lru_cache(maxsize=1)
def markers_of(item: pytest.Item) -> Markers:
    markers = Markers(item.path.parent)
    for mark in _outermost_first(item):
        markers.add(mark)
    if markers.strategies and not is_under_given(item):
        markers.adopt_decorators(vars(getattr(item, "function", item)))
    if markers.settings is not None and not markers.strategies:
        raise ValueError("settings= needs a strategy in the marker, such as strategies.plans().")
    return markers


def _outermost_first(item: pytest.Item) -> list[pytest.Mark]:
    marks = []
    for node in item.listchain():
        own = [mark for mark in node.own_markers if mark.name == "llm_faults"]
        marks += own if isinstance(node, pytest.Module) else _as_read(own, item, node)
    return marks


def _as_read(own: list[pytest.Mark], item: pytest.Item, node: object) -> list[pytest.Mark]:
    """The marks in the order in which they are written, and then those of the parameter.

    pytest stores them in another order, because decorators are applied from the bottom up.
    """
    callspec = getattr(item, "callspec", None) if node is item else None
    on_parameter = [mark for mark in own if callspec and any(mark is m for m in callspec.marks)]
    decorators = [mark for mark in own if not any(mark is m for m in on_parameter)]
    return [*reversed(decorators), *on_parameter]


def _is_strategy(entry: object) -> bool:
    strategies = sys.modules.get("hypothesis.strategies")
    return strategies is not None and isinstance(entry, strategies.SearchStrategy)
