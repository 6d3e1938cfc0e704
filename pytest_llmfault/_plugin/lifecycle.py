"""The harness's life within one test: set up first, judged in the call phase, torn down last."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType
from typing import Any

import pytest

from pytest_llmfault import _reports
from pytest_llmfault._harness import evidence
from pytest_llmfault._harness.harness import LLMFault
from pytest_llmfault._model.errors import Finding, ResilienceWarning, Runaway, SpecViolation
from pytest_llmfault._model.plans import Plan
from pytest_llmfault._model.project import projects
from pytest_llmfault._plugin import pytest_private
from pytest_llmfault._plugin.configuration import HARNESS, IN_USE, is_under_given
from pytest_llmfault._plugin.markers import markers_of

__tracebackhide__ = True

PLANS = pytest.StashKey[tuple[Plan, ...]]()


def prepare(item: pytest.Item) -> None:
    if not isinstance(item, pytest.Function):
        return
    item.stash[IN_USE] = True
    # Other fixtures may build clients, start breakers or send requests.
    pytest_private.set_up_first(item, "llmfault")
    markers = markers_of(item)
    if is_under_given(item):
        from pytest_llmfault._plugin import under_given

        if markers.strategies:
            raise ValueError(
                "A test under @given takes its plan as an argument, not from the marker: write "
                "@given(plan=strategies.plans()) and call llmfault.inject(plan)."
            )
        under_given.adjust_settings(item)


def provide(item: pytest.Item) -> Iterator[LLMFault]:
    harness = item.stash[HARNESS] = markers_of(item).harness(item.stash.get(PLANS, ()))
    try:
        harness.__enter__()
        yield harness
    finally:
        del item.stash[HARNESS]
        if harness._is_active:
            # If the call phase never came, the test has failed or been skipped already.
            harness._simulation.abandon()
            harness.__exit__(None, None, None)


@contextmanager
def calling(item: pytest.Item) -> Iterator[None]:
    draws = IN_USE in item.stash and bool(markers_of(item).strategies)
    with ExitStack() as exits:
        exits.enter_context(_reporting_warnings(item))
        if draws:
            from pytest_llmfault._plugin import fuzzing

            exits.enter_context(pytest_private.replacing_runtest(item, partial(fuzzing.fuzz, item)))
        elif is_under_given(item):
            from pytest_llmfault._plugin import under_given

            exits.enter_context(under_given.resetting_per_example(item))
        else:
            exits.enter_context(pytest_private.replacing_runtest(item, partial(run_once, item)))
        if is_under_given(item) or draws:
            exits.enter_context(evidence.pooling())
        yield


def run_once(item: pytest.Item, runtest: pytest_private.Runtest) -> None:
    with judging(item, item.stash[HARNESS]):
        runtest()


@contextmanager
def judging(item: pytest.Item, harness: LLMFault) -> Iterator[None]:
    """Fails the test's body for what went wrong behind its back, and explains any failure."""
    simulation = harness._simulation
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
        if harness._has_forked and isinstance(error, SpecViolation):
            # That of hundreds of scenarios, most of which passed.
            pytest_private.forget_captured_output(item)
        if not isinstance(error, SpecViolation | Runaway) and harness.history.attempts:
            item.add_report_section("call", "llmfault", harness.history.timeline())
        if not isinstance(error, SpecViolation) and (lines := simulation.reproduction()):
            error.add_note(f"\nTo reproduce, put this in place of the drawn plan:\n\n{lines}")
        raise


def _code_of(item: Any) -> CodeType | None:
    test = item.obj.hypothesis.inner_test if is_under_given(item) else item.function
    return getattr(inspect.unwrap(test), "__code__", None)


@contextmanager
def _reporting_warnings(item: pytest.Item) -> Iterator[None]:
    """Lists warnings in pytest's summary, past the filters: only `strict` makes them errors."""
    project = projects[-1]
    first: dict[str, Finding] = {}

    def collect(finding: Finding) -> None:
        first.setdefault(finding.rule, finding)

    project.on_warning = collect
    try:
        yield
    finally:
        project.on_warning = None
        for finding in first.values():
            lines = (
                f"{finding.rule}: {finding.message}",
                f"Expected: {finding.expected}. Observed: {finding.observed}.",
                f"{finding.fix} To accept this, add the rule to ignore= or llmfault_ignore.",
            )
            text = "\n".join(map(_reports.plain, lines))
            pytest_private.list_warning(item, ResilienceWarning(text))
