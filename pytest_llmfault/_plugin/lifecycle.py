"""The harness's life within one test: set up first, judged in the call phase, torn down last."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import pytest

from pytest_llmfault._harness.harness import LLMFault, simulation_of
from pytest_llmfault._model.errors import ResilienceWarning
from pytest_llmfault._plugin import pytest_private
from pytest_llmfault._plugin.judging import run_once
from pytest_llmfault._plugin.markers import markers_of
from pytest_llmfault._plugin.state import EVENTS, IN_USE, PLANS, SIMULATION, is_under_given
from pytest_llmfault._reports.findings import warning_text
from pytest_llmfault._simulation import evidence

__tracebackhide__ = True


def prepare(item: pytest.Item) -> None:
    if not isinstance(item, pytest.Function):
        return
    item.stash[IN_USE] = True
    # The harness comes first, since other fixtures may build clients or send requests.
    pytest_private.set_up_first(item, "llmfault")
    markers = markers_of(item)
    if is_under_given(item):
        from pytest_llmfault._plugin.fuzzing import given

        if markers.strategies:
            raise ValueError(
                "A test under @given takes its plan as an argument, not from the marker: write "
                "@given(plan=strategies.plans()) and call llmfault.inject(plan)."
            )
        given.adjust_settings(item)


def provide(item: pytest.Item) -> Iterator[LLMFault]:
    harness = markers_of(item).harness(item.stash.get(PLANS, ()))
    simulation = item.stash[SIMULATION] = simulation_of(harness)
    try:
        simulation.start()
        yield harness
    finally:
        del item.stash[SIMULATION]
        if simulation.is_active:
            simulation.stop()


@contextmanager
def calling(item: pytest.Item) -> Iterator[None]:
    draws = IN_USE in item.stash and bool(markers_of(item).strategies)
    events = item.config.stash[EVENTS]
    events.warnings = {}
    events.pool = {} if draws or is_under_given(item) else None
    if draws:
        from pytest_llmfault._plugin.fuzzing.marker import fuzz

        running = pytest_private.replacing_runtest(item, partial(fuzz, item))
    elif is_under_given(item):
        from pytest_llmfault._plugin.fuzzing import given

        running = given.resetting_per_example(item)
    else:
        running = pytest_private.replacing_runtest(item, partial(run_once, item))
    try:
        with running:
            yield
        evidence.require(events.pool or {}, "Over all the examples that Hypothesis tried:\n")
    finally:
        events.pool = None
        # These bypass the warning filters, because only `strict` may turn them into errors.
        for finding in events.warnings.values():
            pytest_private.list_warning(item, ResilienceWarning(warning_text(finding)))
