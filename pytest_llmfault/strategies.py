"""Hypothesis strategies for what goes wrong."""

import inspect
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from pytest_llmfault import faults
from pytest_llmfault._analysis.attempts import REQUEST_TIMEOUT
from pytest_llmfault._model.catalogue import KINDS, is_selected, selectors, traits_of
from pytest_llmfault._model.faults import Crash, Fault, has_trait
from pytest_llmfault._model.plans import Plan, Script
from pytest_llmfault._model.targets import TOOL, Target
from pytest_llmfault._model.validation import check_count, explains_misuse
from pytest_llmfault._wire import services

__all__ = ["Plan", "Script", "plans"]
__tracebackhide__ = True

# Every list runs from mild to harsh, since Hypothesis shrinks towards the start of a list. It takes
# 15 requests to exhaust five attempts of an SDK that makes three requests for each.
_TIMES = [1, 1, 1, 1, 2, 2, 3, 3, 4, 5, 6, 9, 15, None, None, None]
_ARGUMENTS: dict[str, list[Any]] = {
    "latency": [1, 10, 45, 700],
    "tool_result": [None, ""],
}
# Values on either side of the limits at which SDKs stop honouring the header.
_RETRY_AFTER = [None, None, 1, 5, 30, 61, 300]
# A placeholder among the kinds of fault. An entry that draws it injects nothing, and adds its count
# to the next entry's. It comes first, so Hypothesis shrinks towards it. Without it, two kinds of
# fault that together exhaust the retries could not shrink to one longer burst of a single kind.
_ADD_TO_NEXT_ENTRY: list[Fault] = []


@explains_misuse
def plans(
    *,
    targets: Iterable[str] | None = None,
    kinds: Iterable[str] | None = None,
    max_size: int = 8,
) -> st.SearchStrategy[Plan]:
    """Plans of up to `max_size` faults, which shrink to fewer and milder ones.

    `targets` aims each fault at one of them; without it a fault hits whichever request is next.
    `kinds` takes kinds, severities and `resend` values. `crash` and the tool faults are drawn
    only if it names their kind, and so is `response_lost` unless a target is a service.
    """
    check_count("max_size", max_size)
    aims: list[str | None]
    if targets is None:
        aims = [None]
    elif isinstance(targets, str):
        aims = [targets]
    else:
        aims = list(targets)
    chosen = None if kinds is None else selectors(kinds)
    variants = _variants(chosen, [Target.parse(aim) for aim in aims])
    if not aims or not variants:
        raise ValueError("targets= and kinds= must not be empty. Leave them out to draw from all.")
    # Faults that invite a retry lead furthest into an application, so they get a double share.
    retried = [group for group in variants if group[0].resend == "expected"]
    healthy = [[faults.ok()]] * (1 + len(variants) // 6)
    entry = st.tuples(
        st.sampled_from([_ADD_TO_NEXT_ENTRY, *healthy, *retried, *variants]),
        st.integers(0, len(_RETRY_AFTER) - 1),
        st.sampled_from(_TIMES),
        st.sampled_from(aims),
    )
    entries, seeds = st.lists(entry, max_size=max_size), st.integers(0, 2**16)

    # Unlike `builds`, this makes Hypothesis print the plan itself, and not how it was built.
    @st.composite
    def plans(draw: st.DrawFn) -> Plan:
        return _plan(draw(entries), draw(seeds))

    strategy = plans()
    # A hundred draws can miss five of the forty kinds, so the marker also tries each kind alone, as
    # a permanent fault. If that fails, it tries the kind's shorter bursts to find the smallest
    # failure. These are the plans for that, in one series for each kind and target.
    vars(strategy)["_llmfault_burst_series"] = [
        [_plan([(group, 0, times, aim)], 0) for times in dict.fromkeys(_TIMES)]
        for aim in dict.fromkeys([aims[0], *(aim for aim in aims if Target.parse(aim).is_service)])
        for group in _variants(chosen, [Target.parse(aim)])
    ]
    return strategy


def _variants(chosen: tuple[str, ...] | None, aims: list[Target]) -> list[list[Fault]]:
    """For each kind to draw, the faults that its arguments can make."""
    groups = []
    for kind, make in KINDS.items():
        if make is faults.http:
            group = [REQUEST_TIMEOUT, *map(make, (409, 422, 520, 524))]
        elif kind in _ARGUMENTS:
            group = [make(argument) for argument in _ARGUMENTS[kind]]
        elif "sends_retry_after" in traits_of(kind):
            group = [make(retry_after=seconds) for seconds in _RETRY_AFTER]
        elif after := inspect.signature(make).parameters.get("after"):
            values = (False, True) if after.default is False else (1, 0, 2)
            group = [make(after=value) for value in values]
        else:
            group = [make()]
        groups.append([f for f in group if any(_is_wanted(f, chosen, aim) for aim in aims)])
    return [group for group in groups if group]


def _is_wanted(fault: Fault, chosen: tuple[str, ...] | None, aim: Target) -> bool:
    is_needless = has_trait(fault, "does_work") and not aim.is_service
    if isinstance(fault.effect, Crash) or not fault.hits_requests or is_needless:
        return fault.kind in (chosen or ())
    if aim.is_service and services.why_inapplicable(fault):
        return False
    return not has_trait(fault, "passes") if chosen is None else is_selected(fault, chosen)


def _plan(entries: list[tuple[list[Fault], int, int | None, str | None]], seed: int) -> Plan:
    scripts: dict[str | None, list[Fault]] = {}
    carried = 0
    for group, variant, times, target in entries:
        if group is _ADD_TO_NEXT_ENTRY:
            carried += times or 0
            continue
        fault = group[variant % len(group)]
        if not fault.hits_requests and Target.parse(target).provider != TOOL:
            target = TOOL
        if has_trait(fault, "passes"):
            times = min(times or 1, 3)
        elif times is not None:
            times += carried
        carried = 0
        script = scripts.setdefault(target, [])
        if not script or script[-1].times is not None:
            script.append(replace(fault, times=times))
    return Plan(tuple(Script(tuple(script), target) for target, script in scripts.items()), seed)
