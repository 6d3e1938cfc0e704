"""Makes the `llmfault` fixture start afresh for each example of a test under `@given`."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import hypothesis
import pytest

from pytest_llmfault._clock import unsupported
from pytest_llmfault._plugin import pytest_private
from pytest_llmfault._plugin.fuzzing.marker import adjusted
from pytest_llmfault._plugin.judging import judging
from pytest_llmfault._plugin.state import SIMULATION

__tracebackhide__ = True


def adjust_settings(item: pytest.Function) -> None:
    test = item.function
    # Hypothesis's health check is still right about any other function-scoped fixture.
    others = set(inspect.signature(test).parameters) - {"llmfault"}
    has_others = any(pytest_private.is_function_scoped(item, name) for name in others)
    suppressed = [] if has_others else [hypothesis.HealthCheck.function_scoped_fixture]
    settings = getattr(test, "_hypothesis_internal_use_settings", None)
    if settings is None:
        raise unsupported(hypothesis, "settings on a test under @given")
    test._hypothesis_internal_use_settings = adjusted(settings, *suppressed)


@contextmanager
def resetting_per_example(item: Any) -> Iterator[None]:
    if SIMULATION not in item.stash:
        yield
        return
    handle = item.obj.hypothesis
    inner = handle.inner_test
    # Each example keeps what the markers and the other fixtures have set up.
    restart = item.stash[SIMULATION].checkpoint()

    def sync_example(*args: Any, **kwargs: Any) -> Any:
        restart()
        with judging(item):
            return inner(*args, **kwargs)

    async def async_example(*args: Any, **kwargs: Any) -> Any:
        restart()
        with judging(item):
            return await inner(*args, **kwargs)

    wrapper = async_example if inspect.iscoroutinefunction(inner) else sync_example
    handle.inner_test = functools.wraps(inner)(wrapper)
    try:
        yield
    finally:
        handle.inner_test = inner
