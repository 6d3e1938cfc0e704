"""Makes a scenario shorter and milder for as long as it still shows a finding."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import replace

from pytest_llmfault import faults
from pytest_llmfault._model.catalogue import KINDS
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.scenarios import (
    Action,
    Ask,
    AskTogether,
    Cancel,
    Inject,
    Outage,
    Scenario,
    Wait,
    prompts_of,
)
from pytest_llmfault._specs.defaults.recovery_scenarios import after_leaving

__tracebackhide__ = True

_MOST_TRIES = 300
_MILDEST = (faults.rate_limit(), faults.server_error())
_COUNTS = (1, 2, 3, 4, 6, 11)
_PERMANENT = 1000  # what an outage weighs, in entries of a script

Size = tuple[float, ...]


def size(scenario: Scenario) -> Size:
    """Sorts first the scenario that is easiest to read."""
    actions, injected = scenario.actions, list(scenario.faults)
    prompts = [prompt for action in actions for prompt in prompts_of(action)]
    overlapping = len(prompts) - sum(isinstance(action, Ask) for action in actions)
    outages = sum(isinstance(action, Outage) for action in actions)
    return (
        len(prompts),
        len(actions),
        overlapping,
        len(injected),
        outages * _PERMANENT + sum(fault.times or _PERMANENT for fault in injected),
        sum(list(KINDS).index(fault.kind) for fault in injected),
        sum(len(fault.arguments) for fault in injected),
        sum(getattr(action, "target", None) is not None for action in actions),
        sum(map(len, prompts)),
        sum(action.seconds for action in actions if isinstance(action, Wait)),
        scenario.seed != 0,
    )


async def shrink(scenario: Scenario, still_fails: Callable[[Scenario], Awaitable[bool]]) -> None:
    """Offers `still_fails` ever smaller scenarios, until none is left that it accepts."""
    scenario = await _completed(scenario, still_fails)
    tried = {scenario}

    async def adopt(actions: tuple[Action, ...], seed: int | None = None) -> bool:
        nonlocal scenario
        candidate = replace(scenario, actions=actions, seed=scenario.seed if seed is None else seed)
        if candidate in tried or len(tried) > _MOST_TRIES or size(candidate) >= size(scenario):
            return False
        if not any(map(prompts_of, actions)):
            return False  # It could show nothing that the first healthy run has not shown.
        if _stops_at_a_cancel(actions) and not _stops_at_a_cancel(scenario.actions):
            return False
        tried.add(candidate)
        if await still_fails(candidate):
            scenario = candidate
        return scenario is candidate

    before = None
    while scenario != before:
        before = scenario
        count = len(scenario.actions)
        for length in sorted({3, 2, 1, *(count >> n for n in range(1, count.bit_length()))})[::-1]:
            end = len(scenario.actions)
            while end >= length:
                removed = await adopt(scenario.actions[: end - length] + scenario.actions[end:])
                end -= length if removed or length > 3 else 1
        for index in range(len(scenario.actions)):
            for _ in _COUNTS:  # a simpler action may have simpler ones of its own
                head, action, tail = _around(scenario.actions, index)
                if not await _any(adopt((*head, each, *tail)) for each in _simpler(action)):
                    break
        await adopt(scenario.actions, seed=0)


async def _completed(
    scenario: Scenario, still_fails: Callable[[Scenario], Awaitable[bool]]
) -> Scenario:
    """A drawn scenario may stop at a call that is cancelled."""
    if not _stops_at_a_cancel(scenario.actions):
        return scenario
    last = [prompt for action in scenario.actions for prompt in prompts_of(action)][-1]
    longer = replace(scenario, actions=(*scenario.actions, *after_leaving(Ask(last))))
    return longer if await still_fails(longer) else scenario


def _stops_at_a_cancel(actions: tuple[Action, ...]) -> bool:
    """Whether the last call that is cancelled lacks the wait or the call of `after_leaving`."""
    cancels = [index for index, action in enumerate(actions) if isinstance(action, Cancel)]
    later = actions[cancels[-1] :] if cancels else ()
    calls = [index for index, action in enumerate(later) if prompts_of(action)]
    if not calls:
        return False
    return len(calls) == 1 or not any(isinstance(action, Wait) for action in later[calls[0] :])


def _around(
    actions: tuple[Action, ...], index: int
) -> tuple[tuple[Action, ...], Action, tuple[Action, ...]]:
    return actions[:index], actions[index], actions[index + 1 :]


async def _any(tries: Iterable[Awaitable[bool]]) -> bool:
    for attempt in tries:
        if await attempt:
            return True
    return False


def _simpler(action: Action) -> Iterator[Action]:
    match action:
        case AskTogether(prompts) if len(prompts) > 2:
            yield AskTogether(prompts[: max(len(prompts) // 2, 2)])
            yield from (AskTogether(prompts[1:]), AskTogether(prompts[:-1]))
        case AskTogether(prompts):
            yield from map(Ask, prompts)
        case Wait(seconds):
            yield from (Wait(shorter) for shorter in (1, 10, 60) if shorter < seconds)
        case Outage(fault, target):
            yield from (Inject((replace(fault, times=n),), target) for n in _COUNTS)
            yield from (Outage(milder, target) for milder in _milder(fault))
            if fault.hits_requests:
                yield Outage(fault)
        case Inject(script, target):
            yield from (Inject(simpler, target) for simpler in _simpler_scripts(script))
            if all(fault.hits_requests for fault in script):
                yield Inject(script)


def _simpler_scripts(script: tuple[Fault, ...]) -> Iterator[tuple[Fault, ...]]:
    if len(script) > 1:
        yield (replace(script[0], times=sum(fault.times or 1 for fault in script)),)
    for index, fault in enumerate(script):
        before, after = script[:index], script[index + 1 :]
        if before or after:
            yield before + after
        fewer = [replace(fault, times=n) for n in (*_COUNTS, max((fault.times or 1) - 1, 1))]
        for simpler in (*fewer, *_milder(fault)):
            yield (*before, simpler, *after)


def _milder(fault: Fault) -> list[Fault]:
    return [replace(mild, times=fault.times) for mild in _MILDEST if fault.severity]
