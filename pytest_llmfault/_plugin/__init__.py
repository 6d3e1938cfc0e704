"""The pytest plugin. This module loads on every run, so it imports the rest only when needed."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

from pytest_llmfault._plugin.configuration import (
    pytest_addoption,
    pytest_configure,
    pytest_load_initial_conftests,
)
from pytest_llmfault._plugin.state import IN_USE, SIMULATION, is_under_given

if TYPE_CHECKING:
    from pytest_llmfault import LLMFault

__all__ = ["pytest_addoption", "pytest_configure", "pytest_load_initial_conftests"]
__tracebackhide__ = True


@pytest.fixture
def llmfault(request: pytest.FixtureRequest) -> Iterator[LLMFault]:
    """An active `LLMFault`, set up by the test's `llm_faults` markers."""
    from pytest_llmfault._plugin import lifecycle

    yield from lifecycle.provide(request.node)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if "llmfault" in getattr(item, "fixturenames", ()) or item.get_closest_marker("llm_faults"):
        from pytest_llmfault._plugin import lifecycle

        lifecycle.prepare(item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    # A test under `@given` may build its own `LLMFault`, without the fixture. The evidence of its
    # examples must be pooled too.
    may_pool = "pytest_llmfault._harness" in sys.modules and is_under_given(item)
    if SIMULATION not in item.stash and not may_pool:
        return (yield)
    from pytest_llmfault._plugin import lifecycle

    with lifecycle.calling(item):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    if call.excinfo is None or IN_USE not in item.stash:
        return (yield)
    from pytest_llmfault._plugin import tracebacks

    return (yield from tracebacks.without_our_frames(item, call.excinfo))
