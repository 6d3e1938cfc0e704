"""The pytest plugin. This module loads on every run, so all else is imported when first used."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

from pytest_llmfault._plugin import configuration

if TYPE_CHECKING:
    from pytest_llmfault import LLMFault

__tracebackhide__ = True


def pytest_addoption(parser: pytest.Parser) -> None:
    configuration.add_options(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    configuration.fill_keys_early(early_config)


def pytest_configure(config: pytest.Config) -> None:
    configuration.configure(config)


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
    # A test under `@given` may build its own `LLMFault`, which needs the examples pooled too.
    if configuration.HARNESS not in item.stash and not configuration.may_pool(item):
        return (yield)
    from pytest_llmfault._plugin import lifecycle

    with lifecycle.calling(item):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    if call.excinfo is None or configuration.IN_USE not in item.stash:
        return (yield)
    from pytest_llmfault._plugin import tracebacks

    return (yield from tracebacks.without_our_frames(item, call.excinfo))
