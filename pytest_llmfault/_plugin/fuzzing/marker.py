"""Runs a test once for each plan that the strategies in its markers draw."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import hypothesis
import pytest
from hypothesis import HealthCheck, Phase
from hypothesis import strategies as st

from pytest_llmfault._model.errors import HarnessError, NotExercised
from pytest_llmfault._model.plans import Plan
from pytest_llmfault._plugin import pytest_private
from pytest_llmfault._plugin.judging import run_once
from pytest_llmfault._plugin.markers import Markers, markers_of
from pytest_llmfault._plugin.state import PLANS, SIMULATION
from pytest_llmfault._reports import plain

__tracebackhide__ = True

_LEAK = (
    "Some state outlives an example, such as a breaker or a cache\n"
    "at module level: build or reset it in a function-scoped fixture."
)


def fuzz(item: pytest.Item, runtest: pytest_private.Runtest) -> None:
    markers = markers_of(item)
    failures: list[tuple[BaseException, list[str]]] = []
    sent: list[bool] = []

    def example(plans: tuple[Plan, ...]) -> None:
        item.stash[PLANS] = plans
        pytest_private.rebuild_function_fixtures(item)
        try:
            run_once(item, runtest)
        except (Exception, pytest.fail.Exception) as error:
            failures[:] = [(error, list(getattr(error, "__notes__", ())))]
            raise
        sent.append(bool(item.stash[SIMULATION].provider.journal.attempts))

    # Every test is run through this one function, and Hypothesis keys saved examples by a
    # function's source. So add the test's id to the key.
    example._hypothesis_internal_add_digest = item.nodeid.encode()  # type: ignore[attr-defined]
    try:
        _search(example, markers)
    except hypothesis.errors.Flaky:
        if not failures:
            raise
        first_line = plain(str(failures[0][0]).partition("\n")[0])
        raise HarnessError(
            f"The same plan gave two results. {_LEAK}\nOne of them was this failure: {first_line}"
        ) from None
    except BaseException as error:
        # Replace Hypothesis's notes, which name this function, with ours, which have lines to
        # paste.
        if failures and failures[0][0] is error:
            error.__notes__ = failures[0][1]
        raise
    else:
        if sent and sent[0] and sent.count(False) > len(sent) / 2:
            raise NotExercised(f"Only {sum(sent)} of {len(sent)} examples sent a request. {_LEAK}")
    finally:
        failures.clear()
        if PLANS in item.stash:
            del item.stash[PLANS]


def _search(example: Callable[..., None], markers: Markers) -> None:
    settings = _settings(markers.settings)
    first, *others = markers.strategies
    # After the random examples, each kind of fault is tried alone. Each series holds the plans for
    # one kind, from the shortest burst to a permanent fault.
    all_series = vars(first).get("_llmfault_burst_series", ())
    # Each series counts towards max_examples, so they are left out if they would take over half.
    is_too_many = 2 * len(all_series) > settings.max_examples
    if others or is_too_many or Phase.generate not in settings.phases:
        all_series = ()

    def run(plans: Sequence[Plan] = (), **changes: Any) -> None:
        test: Any = hypothesis.given(st.tuples(*markers.strategies))(example)
        for plan in reversed(plans):
            test = hypothesis.example((plan,))(test)
        if markers.seed is not None:
            test = hypothesis.seed(markers.seed)(test)
        hypothesis.settings(settings, **changes)(test)()

    run(max_examples=settings.max_examples - len(all_series))
    for series in all_series:
        # Try the permanent fault first. If that fails, find the shortest burst that fails too.
        if _fails(partial(run, series[-1:], phases=[Phase.explicit])):
            run(series, phases=[Phase.explicit])
            raise hypothesis.errors.Flaky("a plan failed only once")


def _fails(work: Callable[[], None]) -> bool:
    try:
        work()
    except (Exception, pytest.fail.Exception):
        return True
    return False


def adjusted(settings: hypothesis.settings, *suppressed: HealthCheck) -> hypothesis.settings:
    """Turns off what does not suit a test that calls an SDK."""
    default: Any = hypothesis.settings.default
    checks = {*settings.suppress_health_check, HealthCheck.too_slow, *suppressed}
    return hypothesis.settings(
        settings,
        # An SDK's first request exceeds the default deadline. Keep only one that the user set.
        deadline=None if settings.deadline == default.deadline else settings.deadline,
        # Explaining takes many times longer than shrinking, and points at the simulation's lines.
        phases=[phase for phase in settings.phases if phase is not Phase.explain],
        suppress_health_check=list(checks),
    )


def _settings(given: object) -> hypothesis.settings:
    settings = hypothesis.settings() if given is None else given
    if not isinstance(settings, hypothesis.settings):
        raise TypeError(f"settings={given!r} must be a hypothesis.settings(...).")
    return hypothesis.settings(adjusted(settings), print_blob=False, report_multiple_bugs=False)
