"""Concludes the simulation when a test's body ends, so that pytest reports it as a failure."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

import pytest

from pytest_llmfault._model.errors import Runaway, SpecViolation
from pytest_llmfault._plugin import pytest_private
from pytest_llmfault._plugin.state import SIMULATION, is_under_given
from pytest_llmfault._reports import timeline

__tracebackhide__ = True


def run_once(item: pytest.Item, runtest: pytest_private.Runtest) -> None:
    with judging(item):
        runtest()


@contextmanager
def judging(item: pytest.Item) -> Iterator[None]:
    """Concludes the simulation after the test's body, and adds a timeline to any failure."""
    simulation = item.stash[SIMULATION]
    simulation.provider.invocations.test_code = _code_of(item)
    try:
        try:
            yield
        except BaseException as error:
            simulation.conclude(error)
            raise
        simulation.conclude(None)
    except (Exception, pytest.fail.Exception) as error:
        pytest_private.drop_report_section(item, "llmfault")
        if simulation.has_nested and isinstance(error, SpecViolation):
            # Drop captured output: it mixes all of verify's scenarios.
            pytest_private.forget_captured_output(item)
        record = simulation.provider.record()
        if not isinstance(error, SpecViolation | Runaway) and record.all_attempts:
            item.add_report_section("call", "llmfault", timeline(record))
        if not isinstance(error, SpecViolation) and (lines := simulation.reproduction()):
            error.add_note(f"\nTo reproduce, put this in place of the drawn plan:\n\n{lines}")
        raise


def _code_of(item: Any) -> CodeType | None:
    test = item.obj.hypothesis.inner_test if is_under_given(item) else item.function
    return getattr(inspect.unwrap(test), "__code__", None)
