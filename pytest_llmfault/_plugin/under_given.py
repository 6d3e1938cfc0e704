"""Makes the `llmfault` fixture start afresh for each example of a test under `@given`."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import hypothesis
import pytest

from pytest_llmfault._harness.arrangements import Arrangements
from pytest_llmfault._harness.harness import LLMFault
from pytest_llmfault._plugin import pytest_private
from pytest_llmfault._plugin.configuration import HARNESS
from pytest_llmfault._plugin.fuzzing import deadline_of, phases_of
from pytest_llmfault._plugin.lifecycle import judging

__tracebackhide__ = True


def adjust_settings(item: pytest.Function) -> None:
    test = item.function
    settings = test._hypothesis_internal_use_settings
    suppressed = {*settings.suppress_health_check, hypothesis.HealthCheck.too_slow}
    # The check is still right about any other fixture.
    others = set(inspect.signature(test).parameters) - {"llmfault"}
    if not any(pytest_private.is_function_scoped(item, name) for name in others):
        suppressed.add(hypothesis.HealthCheck.function_scoped_fixture)
    test._hypothesis_internal_use_settings = hypothesis.settings(
        settings,
        deadline=deadline_of(settings),
        phases=phases_of(settings),
        suppress_health_check=list(suppressed),
    )


@contextmanager
def resetting_per_example(item: Any) -> Iterator[None]:
    harness = item.stash.get(HARNESS, None)
    if harness is None:
        yield
        return
    handle = item.obj.hypothesis
    inner = handle.inner_test
    example = functools.partial(_example, item, harness, harness._arrangements)

    def sync_example(*args: Any, **kwargs: Any) -> Any:
        with example():
            return inner(*args, **kwargs)

    async def async_example(*args: Any, **kwargs: Any) -> Any:
        with example():
            return await inner(*args, **kwargs)

    wrapper = async_example if inspect.iscoroutinefunction(inner) else sync_example
    handle.inner_test = functools.wraps(inner)(wrapper)
    try:
        yield
    finally:
        handle.inner_test = inner


@contextmanager
def _example(item: pytest.Item, harness: LLMFault, arrangements: Arrangements) -> Iterator[None]:
    """Restarts the harness, with what the markers and the other fixtures had set up."""
    harness._simulation.abandon()
    harness.__exit__(None, None, None)
    harness._arrangements = arrangements
    harness.__enter__()
    with judging(item, harness):
        yield
