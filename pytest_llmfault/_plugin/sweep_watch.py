"""Notices which tests make LLM requests, and changes nothing about their ordinary run."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import pytest

from pytest_llmfault import _wire
from pytest_llmfault._clock import RealClock
from pytest_llmfault._harness.simulation import hosts_for
from pytest_llmfault._intercept.patches import active_provider
from pytest_llmfault._intercept.watching import Tap
from pytest_llmfault._model.project import projects
from pytest_llmfault._plugin.configuration import HARNESS, IN_USE, is_under_given
from pytest_llmfault._plugin.markers import markers_of
from pytest_llmfault._plugin.report_gathering import name_of

__tracebackhide__ = True


@dataclass
class _Watched:
    item: pytest.Item
    passed: bool = True
    made_request: bool = False
    exemption: str = ""


class Watch:
    """A plugin for the ordinary runs."""

    def __init__(self) -> None:
        # The tests that passed and made a request, each with the reason to leave it out, if any.
        self.found: dict[pytest.Item, str] = {}
        self._hosts = hosts_for(tuple(projects[-1].hosts.items()))
        self._outer_provider = active_provider()
        self._test: _Watched | None = None
        self.close = Tap(self._note).close

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        self._test = _Watched(item)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> Generator[None, Any, Any]:
        # A wider fixture's request is no one test's, and under xdist the first user varies.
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
            if report.when == "teardown":
                self._test = None
                if test.passed and test.made_request:
                    self.found[item] = _exemption(item) or test.exemption
                    report.llmfault_awaits_sweep = name_of(item)
        return report

    def _note(self, method: str, url: str, body: bytes) -> None:
        test, provider, parts = self._test, active_provider(), urlsplit(url)
        # A synthetic upstream is our own, made to learn what an SDK raises.
        if test is None or (provider and provider.upstream == "synthetic"):
            return
        test.made_request = test.made_request or bool(
            _wire.recognize(method, parts.netloc, parts.path, body, self._hosts)
        )
        if provider is None or provider is self._outer_provider:
            return
        harness = test.item.stash.get(HARNESS, None)
        if provider.upstream == "live":
            test.exemption = 'it asks for upstream="live", and a rerun must not reach a provider'
        elif harness is None or provider is not harness._simulation.provider:
            test.exemption = "it runs simulations of its own, with verify() or LLMFault()"
        elif provider.listening or isinstance(provider.clock, RealClock):
            test.exemption = "it runs in real time, in which one hang takes minutes"


def _exemption(item: pytest.Item) -> str:
    if not isinstance(item, pytest.Function):
        return "only test functions and methods can be rerun"
    if is_under_given(item) or (IN_USE in item.stash and markers_of(item).strategies):
        return "Hypothesis runs it, so it has no fixed list of requests"
    return ""
