"""Notices which tests make LLM requests, and changes nothing about their ordinary run."""

import inspect
import sys
from collections.abc import Generator
from dataclasses import dataclass, field
from traceback import walk_stack
from typing import Any
from urllib.parse import urlsplit

import pytest

from pytest_llmfault import _wire
from pytest_llmfault._clock import RealClock
from pytest_llmfault._plugin.markers import markers_of
from pytest_llmfault._plugin.state import IN_USE, SIMULATION, is_under_given, name_of
from pytest_llmfault._simulation.project import Project
from pytest_llmfault._simulation.simulation import hosts_for
from pytest_llmfault._transports.patches import active_provider
from pytest_llmfault._transports.watching import Tap

__tracebackhide__ = True


@dataclass
class Watched:
    item: pytest.Item
    passed: bool = True
    models: set[str] = field(default_factory=set)  # the models that it asked
    asks_in_setup: bool = False
    asks_directly: bool = True  # No other task or thread stood between the test and a request.
    exemption: str = ""  # the reason not to sweep it, if there is one


class RequestWatcher:
    """A plugin that watches the ordinary run of each test."""

    def __init__(self, project: Project) -> None:
        self.found: dict[pytest.Item, Watched] = {}  # the tests that passed and made a request
        self._hosts = hosts_for(tuple(project.hosts.items()))
        self._outer_provider = active_provider()
        self._test: Watched | None = None
        self.close = Tap(self._note).close

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        self._test = Watched(item)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> Generator[None, Any, Any]:
        # A wider fixture's request belongs to no one test: under xdist, its first user varies.
        test = self._test
        if request.scope != "function":
            self._test = None
        try:
            return (yield)
        finally:
            self._test = test

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if test := self._test:
            test.passed &= report.passed and not hasattr(report, "wasxfail")
            if report.when == "setup":
                test.asks_in_setup = bool(test.models)
            if report.when == "teardown":
                self._test = None
                if test.passed and test.models:
                    test.exemption = _exemption(item) or test.exemption
                    self.found[item] = test
                    report.llmfault_awaits_sweep = name_of(item)
        return report

    def _note(self, method: str, url: str, body: bytes) -> None:
        test, provider, parts = self._test, active_provider(), urlsplit(url)
        # A synthetic upstream is our own probe of what an SDK raises, not the test's request.
        if test is None or (provider and provider.upstream == "synthetic"):
            return
        if request := _wire.recognize(method, parts.netloc, parts.path, body, self._hosts):
            test.models.add(request.model)
            test.asks_directly &= _is_on_stack(test.item)
        if provider is None or provider is self._outer_provider:
            return
        simulation = test.item.stash.get(SIMULATION, None)
        if provider.upstream == "live":
            test.exemption = 'it asks for upstream="live", and a rerun must not reach a provider'
        elif simulation is None or provider is not simulation.provider:
            test.exemption = "it runs simulations of its own, with verify() or LLMFault()"
        elif provider.listening or isinstance(provider.clock, RealClock):
            test.exemption = "it runs in real time, in which one hang takes minutes"


def _is_on_stack(item: pytest.Item) -> bool:
    function: Any = getattr(item, "function", None)
    code = getattr(inspect.unwrap(function), "__code__", None)
    for frame, _ in walk_stack(sys._getframe()):
        if frame.f_code is code:
            return True
        if frame.f_globals.get("__name__", "").startswith(("asyncio.", "trio.")):
            break
    return False


def _exemption(item: pytest.Item) -> str:
    if not isinstance(item, pytest.Function):
        return "only test functions and methods can be rerun"
    if is_under_given(item) or (IN_USE in item.stash and markers_of(item).strategies):
        return "Hypothesis runs it, so it has no fixed list of requests"
    return ""
