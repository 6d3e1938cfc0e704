"""Learns which models an application can reach, and how, by playing scenarios on it."""

import glob
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from pytest_llmfault import _wire, faults
from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import REQUEST_TIMEOUT, destination_of
from pytest_llmfault._analysis.conversations import conversations, remembers
from pytest_llmfault._analysis.results import has_failed
from pytest_llmfault._explorer import prompts as prompting
from pytest_llmfault._explorer.explorer import Explorer
from pytest_llmfault._explorer.leaks import FAILED_CALLS, Canaries
from pytest_llmfault._explorer.service_survey import calling_every_tool, find_services
from pytest_llmfault._model.catalogue import KINDS, plain_faults
from pytest_llmfault._model.errors import NotExercised
from pytest_llmfault._model.events import Attempt, Call, Record
from pytest_llmfault._model.faults import Fault, StreamBreak
from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.observations import Observation
from pytest_llmfault._model.profiles import AppProfile, Endpoint, Turn, stages_among
from pytest_llmfault._model.scenarios import (
    Aim,
    Ask,
    AskTogether,
    Cancel,
    Inject,
    Outage,
    Scenario,
    scenario_for,
)
from pytest_llmfault._model.stages import stage_of
from pytest_llmfault._model.targets import TOOL
from pytest_llmfault._simulation.evidence import requests_seen
from pytest_llmfault._specs.spec import SLOW

__tracebackhide__ = True

_Observe = Callable[[Scenario], Awaitable[Observation]]
Name = Callable[[Request], str]  # gives the target by which scenarios name a request's model

# The first of these outages that causes a fallback is used to reach that fallback. An overflow is
# tried first because it takes one request and no time, and leaves the model's breaker closed.
_OUTAGES = (faults.context_overflow(), faults.unavailable(), faults.rate_limit())
# For these the SDK raises nothing, and leaves the application to read the event.
_SILENT = (faults.stream_error(shape="flat"), faults.stream_error(shape="failed"))
# Ends the survey of an application that invents a new model name for every attempt.
_MOST_ENDPOINTS = 16
_FEW_TURNS, _MANY_TURNS = 6, 24
_MOST_TURNS = 3  # So many turns of a conversation each get scenarios of their own.

WORK = "finding out what the application does with no fault"


async def find_profiles(
    explorer: Explorer, given: Sequence[str], *, each_prompt: bool
) -> list[AppProfile]:
    """One profile for each route that the prompts take. Empty if a healthy call already fails."""
    routes: dict[tuple[str, ...], list[str]] = {}
    surveyed = given if each_prompt else given[:1]
    for prompt in surveyed:
        record = (await explorer.observe(scenario_for("no fault", Ask(prompt)))).record
        _require_connections(record)
        if record.halt or record.failed_assertion or record.calls[-1].raised:
            if explorer.has_new_failures():
                return []
            broken = explorer.trials.failing_rules()
            if record.halt and broken:  # A call that only fails can still meet faults.
                raise NotExercised(
                    "verify() could try no fault, since a call never ends even with none. A "
                    f"baseline cannot make up for that: fix {', '.join(broken)} first."
                )
        conditions = explorer.executor.conditions
        conditions.usual_requests = max(conditions.usual_requests, len(record.all_attempts))
        if record.attempts:
            route = {f"{attempt.host}/{attempt.model}" for attempt in record.all_attempts}
            routes.setdefault(tuple(sorted(route)), []).append(prompt)
    if not routes:
        raise NotExercised(
            f"verify() had nothing to judge: ask({given[0]!r}) asked no model.\n"
            f"{requests_seen(record)}\n"
            "  If it needs a prompt of its own, pass prompts=[...]. If it answered from a cache "
            "that an earlier test filled, that state leaks: build the cache inside make_app()."
        )
    return [
        replace(
            await _profile(explorer, alike if each_prompt else given),
            other_routes=tuple(Ask(other[0]) for other in routes.values() if other is not alike),
        )
        for alike in routes.values()
    ]


async def provoke_leaks(explorer: Explorer, leaks: Canaries, profile: AppProfile) -> None:
    """A search that cannot afford this plays no scenario that would open a breaker either."""
    if explorer.budget.most_calls(FAILED_CALLS) == FAILED_CALLS:
        await leaks.provoke(profile)


def _require_connections(healthy: Record) -> None:
    """A failure that we caused is no finding."""
    if healthy.refused_hosts and any(call.raised for call in healthy.calls):
        raise NotExercised(
            "verify() could try no fault, since a call fails even with none. It needs a "
            f"connection to {', '.join(healthy.refused_hosts)}, which was refused."
        )


async def _profile(explorer: Explorer, given: Sequence[str]) -> AppProfile:
    prompts, similar_prompts = await _find_prompts(explorer, given)
    explorer.prompts = prompts
    endpoints, name = await _find_endpoints(explorer.observe, prompts[0])
    healthy = Analysis((await explorer.observe(Scenario((Ask(prompts[0]),)))).record)
    tool_setup = () if healthy.record.tool_runs else tuple(calling_every_tool(endpoints)[-1:])
    using_tools = (
        await explorer.rehearse(*tool_setup, Ask(prompts[0])) if tool_setup else healthy.record
    )
    calls, shares_history = await _converse(
        explorer, prompts, is_long_allowed=bool(similar_prompts)
    )
    obstacle = await _obstacle_to_overlap(explorer, prompts, healthy, shares_history)
    unchecked = [f"Calls that overlap, since {obstacle}."] if obstacle else []
    if not explorer.executor.subject.takes_prompts:
        unchecked.append("Caches and breakers across prompts, since the program has one input.")
    if not any(traced.fresh for traced in healthy.provenance):
        unchecked.append(
            "Which reply a result came from, since no result holds one as it was sent."
        )
    return AppProfile(
        endpoints=endpoints,
        prompts=prompts,
        similar_prompts=similar_prompts,
        can_overlap=not obstacle,
        can_cancel=await _can_be_cancelled(explorer, prompts[0]),
        services=await find_services(explorer, Ask(prompts[0]), healthy.record, endpoints),
        tools=tuple(dict.fromkeys(run.name for run in using_tools.tool_runs)),
        tool_setup=tool_setup,
        tool_faults=tuple(dict.fromkeys(_tool_faults(using_tools))),
        turns=tuple(_turns(calls, shares_history, name)),
        unchecked=tuple(unchecked),
    )


async def _can_be_cancelled(explorer: Explorer, prompt: str) -> bool:
    if not explorer.executor.subject.can_cancel:
        return False
    record = await explorer.rehearse(SLOW, Cancel(0.01), Ask(prompt))
    return any(call.cancelled_at is not None for call in record.calls)


def _tool_faults(record: Record) -> Iterator[Inject]:
    for run in record.tool_runs:
        for fault in run.transport_faults:
            yield Inject((fault,), f"{TOOL}/{glob.escape(run.name)}")


async def _keeps_turns_apart(explorer: Explorer, prompts: Sequence[str]) -> bool:
    """Whether overlapping calls on one conversation work: neither sees nor loses the other."""
    record = await explorer.rehearse(SLOW, AskTogether(tuple(prompts[:2])), *map(Ask, prompts[2:3]))
    if len(record.calls) < 3 or any(has_failed(call) or not call.attempts for call in record.calls):
        return False
    seen, (*both, later) = conversations(Analysis(record)), record.calls
    is_mixed = any(seen.others_in(attempt) for call in both for attempt in call.attempts)
    return not is_mixed and len(seen.others_in(later.attempts[-1])) == len(both)


async def _converse(
    explorer: Explorer, prompts: Sequence[str], *, is_long_allowed: bool
) -> tuple[tuple[Call[Any], ...], bool]:
    """A healthy conversation, long enough for a summary or a trim, and whether it is remembered."""
    most_calls = explorer.budget.most_calls
    record = await explorer.rehearse(*map(Ask, prompts[: most_calls(_FEW_TURNS)]))
    if not remembers(Analysis(record)):
        return record.calls, False
    variants = [prompts]
    if is_long_allowed:
        variants.append([prompting.lengthened(prompt) for prompt in prompts])
    for texts in variants:
        longer = await explorer.rehearse(*map(Ask, texts[: most_calls(_MANY_TURNS)]))
        if len(_changes(longer.calls)) > len(_changes(record.calls)):
            return longer.calls, True
    return record.calls, True


def _changes(calls: Sequence[Call[Any]]) -> list[int]:
    """Where a call first takes a new route, and where the conversation first stops growing."""
    routes: dict[Hashable, int] = {}
    sizes = []
    for index, call in enumerate(calls):
        if call.attempts:
            routes.setdefault(tuple((destination_of(a), a.site) for a in call.attempts), index)
            sizes.append((index, len(call.attempts[-1].request.messages)))
    growing = [(index, size > before) for (_, before), (index, size) in pairwise(sizes)]
    trims = [index for (_, grew), (index, grows) in pairwise(growing) if grew and not grows]
    return sorted({*routes.values(), *trims[:1]} - {0})[:_MOST_TURNS]


def _turns(calls: Sequence[Call[Any]], shares_history: bool, name: Name) -> Iterator[Turn]:
    asks = [Ask(call.inputs[0].text or "") for call in calls]
    indexes = set(_changes(calls))
    if shares_history:
        indexes.add(1)  # the first call that has an earlier turn to remember
    for index in sorted(indexes):
        endpoints = tuple(_endpoint(name(a.request), [a], [a]) for a in calls[index].attempts)
        after = (*asks[index + 1 :], *asks)[:2]
        yield Turn(before=tuple(asks[:index]), ask=asks[index], after=after, endpoints=endpoints)


async def _obstacle_to_overlap(
    explorer: Explorer, prompts: Sequence[str], healthy: Analysis, shares_history: bool
) -> str:
    subject = explorer.executor.subject
    if not subject.can_overlap:
        return "the program serves one call at a time"
    if len(prompts) < 2:
        return "the application takes only one prompt"
    if shares_history and not await _keeps_turns_apart(explorer, prompts):
        return "they would share one conversation"
    if (
        explorer.executor.conditions.on_running_loop or subject.learned.starts_async
    ) and not subject.learned.calls_async:
        return "ask() is not async and runs on an event loop"
    if await _library_refuses_overlap(explorer, prompts, healthy):
        return "a library that it uses turns a second call away"
    if subject.learned.calls_async:
        return ""
    # A connection to SQLite, or a timeout by signal, works only on the thread that made it.
    threaded = Analysis(await explorer.rehearse(AskTogether((prompts[0],))))
    outcomes = (
        [(len(s.call.attempts), s.failed, bool(s.fresh)) for s in analysis.provenance]
        for analysis in (healthy, threaded)
    )
    return "" if next(outcomes) == next(outcomes) else "ask() does not work from another thread"


async def _library_refuses_overlap(
    explorer: Explorer, prompts: Sequence[str], healthy: Analysis
) -> bool:
    """An agent may say that it serves one call at a time, which is no bug under faults."""
    if all(frame.role != "library" for sent in healthy.record.attempts for frame in sent.path):
        return False
    record = await explorer.rehearse(SLOW, AskTogether(tuple(prompts[:2])))
    turned_away = (call.raised for call in record.calls if call.raised and not call.attempts)
    return any(
        error.is_a(RuntimeError) and frame.role == "library"
        for error in turned_away
        for frame in error.path[-1:]
    )


async def _find_endpoints(play: _Observe, prompt: str) -> tuple[tuple[Endpoint, ...], Name]:
    """Every model that `prompt` reaches, when all is well or when those before it are down."""
    ask = Ask(prompt)
    endpoints, seen = await _walk(play, ask, _by_provider)
    if len({_by_host(request) for request in seen}) > len({_by_provider(r) for r in seen}):
        # One model is deployed on several hosts.
        return (await _walk(play, ask, _by_host))[0], _by_host
    return endpoints, _by_provider


async def _walk(play: _Observe, ask: Ask, name: Name) -> tuple[tuple[Endpoint, ...], list[Request]]:
    reached: dict[str, tuple[tuple[Outage, ...], list[Attempt]]] = {}
    seen: list[Request] = []

    async def explore(*setup: Outage) -> dict[str, list[Attempt]]:
        scenario = scenario_for("every fault on every model" if setup else "no fault", *setup, ask)
        if setup:  # The search will ask for the same scenario, and then need not play it again.
            target = setup[-1].target or ""
            first = reached[target][1][0]
            scenario = replace(scenario, aim=Aim(target, stage_of(first), setup[-1].fault))
        observation = await play(scenario)
        attempts: dict[str, list[Attempt]] = {}
        calls = observation.record.calls
        last_attempts = calls[-1].attempts if calls else []
        for attempt in last_attempts:
            attempts.setdefault(name(attempt.request), []).append(attempt)
            seen.append(attempt.request)
        for target in attempts:
            reached.setdefault(target, (setup, attempts[target]))
        return attempts

    await explore()
    endpoints: list[Endpoint] = []
    while len(endpoints) < min(len(reached), _MOST_ENDPOINTS):
        target, (setup, healthy) = list(reached.items())[len(endpoints)]
        tried = {fault: await explore(*setup, Outage(fault, target)) for fault in _OUTAGES}
        failed = tried[faults.unavailable()].get(target, healthy)
        endpoints.append(replace(_endpoint(target, healthy, failed), setup=setup))
    return tuple(endpoints), seen


def _endpoint(target: str, healthy: list[Attempt], failed: list[Attempt]) -> Endpoint:
    stages = stages_among(healthy, target)
    return Endpoint(
        target=target,
        stages=tuple(replace(each, faults=tuple(_applicable(each.request))) for each in stages),
        setup=(),
        attempts=len(failed),
        sdk_attempts=1 + max(attempt.sdk_retry for attempt in failed),
    )


def _by_provider(request: Request) -> str:
    return f"{request.provider}/{request.model or '*'}"


def _by_host(request: Request) -> str:
    host = request.host if ":" in request.host or "." in request.host else f"{request.host}:80"
    return f"{host}/{request.model or '*'}"


def _applicable(request: Request) -> Iterator[Fault]:
    silent = _SILENT if request.stream else ()
    # A proxy's 520 finds the applications that list the statuses they know.
    for fault in (*plain_faults(), REQUEST_TIMEOUT, faults.http(520), *silent):
        if fault.severity and _wire.why_inapplicable(request, fault) is None:
            yield fault
            if request.stream and isinstance(fault.effect, StreamBreak) and fault not in _SILENT:
                yield KINDS[fault.kind](after=0)


async def _find_prompts(
    explorer: Explorer, given: Sequence[str]
) -> tuple[tuple[str, ...], tuple[tuple[str, str], ...]]:
    """The prompts that the application accepts, and the pairs of long, nearly equal prompts.

    An application may take only prompts that it knows, or refuse long ones, and so may a cassette.
    """

    async def accepts(prompt: str) -> bool:
        record = await explorer.rehearse(Ask(prompt))
        healthy = all(attempt.fault is None for attempt in record.attempts)
        return bool(record.attempts) and healthy and not record.halt and not record.calls[0].raised

    if not explorer.executor.subject.takes_prompts:
        return tuple(given[:1]), ()
    more = prompting.numbered(given)
    prompts = (*given, *more) if more and await accepts(more[0]) else tuple(given)
    pairs = prompting.twins(*prompts[:2]) if len(prompts) > 1 else ()
    if explorer.budget.most_calls(len(pairs)) < len(pairs):
        return prompts, ()  # Calls this dear are better spent on faults.
    return prompts, tuple([pair for pair in pairs if await accepts(pair[0])])
