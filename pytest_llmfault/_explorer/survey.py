"""Learns which models an application can reach, and how, by playing scenarios on it."""

from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

from pytest_llmfault import _wire, faults
from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import destination_of
from pytest_llmfault._analysis.conversations import conversations, remembers
from pytest_llmfault._analysis.results import has_failed
from pytest_llmfault._analysis.wording import describe_error
from pytest_llmfault._explorer import prompts as prompting
from pytest_llmfault._explorer.applicable import endpoint_for
from pytest_llmfault._explorer.branch_survey import branches_for, find_branch_endpoints, tools_on
from pytest_llmfault._explorer.budget import Cost
from pytest_llmfault._explorer.explorer import Explorer
from pytest_llmfault._explorer.leaks import FAILED_CALLS, Canaries
from pytest_llmfault._explorer.playing_along import branches as playing_along
from pytest_llmfault._explorer.service_survey import calling_every_tool, find_services
from pytest_llmfault._model.errors import HarnessError, NotExercised
from pytest_llmfault._model.events import Attempt, Call, Record
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.observations import Observation
from pytest_llmfault._model.profiles import AppProfile, Endpoint, Name, Turn
from pytest_llmfault._model.scenarios import (
    Action,
    Aim,
    Ask,
    AskTogether,
    Cancel,
    Outage,
    Scenario,
    scenario_for,
)
from pytest_llmfault._model.stages import stage_of
from pytest_llmfault._reports.findings import place
from pytest_llmfault._safety.text import plain
from pytest_llmfault._simulation.evidence import requests_seen
from pytest_llmfault._specs.spec import SLOW
from pytest_llmfault._subjects.subject import Play
from pytest_llmfault._subjects.work import rounded, work_of_a_fork

__tracebackhide__ = True

_Observe = Callable[[Scenario], Awaitable[Observation]]

# The first of these outages that causes a fallback is used to reach that fallback. An overflow is
# tried first because it takes one request and no time, and leaves the model's breaker closed.
_OUTAGES = (faults.context_overflow(), faults.unavailable(), faults.rate_limit())
# Ends the survey of an application that invents a new model name for every attempt.
_MOST_ENDPOINTS = 16
_MOST_PROCESSES = 4
_FEW_TURNS, _MANY_TURNS = 6, 24
_MOST_TURNS = 3  # So many turns of a conversation each get scenarios of their own.

WORK = "finding out what the application does with no fault"


async def play_along(explorer: Explorer, leaks: Canaries, prompts: Sequence[str]) -> None:
    """Finds the healthy replies on which the rest of the survey and every scenario build."""
    with explorer.budget.until_stopped(playing_along.WORK):
        await _weigh(explorer, prompts[0])
        found = await playing_along.find_replies(explorer.executor, explorer.budget, leaks, prompts)
        if explorer.executor.conditions.replies:
            await _weigh(explorer, prompts[0])
        explorer.healthy_runs = found
        for record in found.records:
            explorer.reach.add(record)


async def _weigh(explorer: Explorer, prompt: str) -> None:
    """Tells a budget that bounds the work what a healthy call takes."""
    if not explorer.budget.bounds_work:
        return
    executor = explorer.executor
    play = Play(Scenario((Ask(prompt),)), recording="nothing", counts_work=True)
    with suppress(HarnessError):  # The survey will meet it too, and report it.
        work = (await executor.processes()[0].observe(play)).work
        explorer.budget.cost = Cost(rounded(work), work_of_a_fork() if executor.is_isolated else 0)


async def find_profiles(
    explorer: Explorer, given: Sequence[str], *, each_prompt: bool
) -> list[AppProfile]:
    """One profile for each route that the prompts take. Empty if a healthy call already fails."""
    routes: dict[tuple[str, ...], list[str]] = {}
    surveyed = given if each_prompt else given[:1]
    for prompt in surveyed:
        record = (await explorer.observe(scenario_for("no fault", Ask(prompt)))).record
        _require_connections(record)
        _require_usable_replies(record, explorer)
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
    if explorer.budget.most_calls(FAILED_CALLS) == FAILED_CALLS and not profile.most_calls:
        await leaks.provoke(profile)


def _require_connections(healthy: Record) -> None:
    """A failure that we caused is no finding."""
    if healthy.refused_hosts and any(call.raised for call in healthy.calls):
        raise NotExercised(
            "verify() could try no fault, since a call fails even with none. It needs a "
            f"connection to {', '.join(healthy.refused_hosts)}, which was refused."
        )


def _require_usable_replies(healthy: Record, explorer: Explorer) -> None:
    """What a reply that we made up does to a call with no fault is no finding either."""
    last = healthy.attempts[-1] if healthy.attempts else None
    if last is None or last.outcome != "ok" or not _wire.has_text(last.request):
        return
    has_made_up = bool(explorer.executor.conditions.replies)
    if not has_made_up and last.source != "synthetic":
        return
    raised = healthy.calls[-1].raised if healthy.calls else None
    if healthy.halt and healthy.halt.reason == "runaway":
        what = "never ends"
    elif raised and (has_made_up or raised.is_a(ValueError, LookupError)):
        what = f"raises {describe_error(raised)}"
    else:
        return
    where = f" at {place(last.site)}" if last.site else ""
    raise NotExercised(
        f"verify() could try no fault, since a call {plain(what)} even with none. No reply that "
        f"could be made up for the request{where} took it further. Give one with "
        "llmfault.reply() or llmfault.reply_when()."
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
    branches = await branches_for(explorer, given)
    tools: dict[str, tuple[Action, ...]] = {run.name: tool_setup for run in using_tools.tool_runs}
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
        most_calls=_most_calls(explorer),
        can_cancel=await _can_be_cancelled(explorer, prompts[0]),
        branches=find_branch_endpoints(branches, endpoints, name),
        services=await find_services(
            explorer, Ask(prompts[0]), healthy.record, endpoints, branches
        ),
        tools=tools | {tool: way for tool, way in tools_on(branches).items() if tool not in tools},
        tool_setup=tool_setup,
        tool_faults=dict(_tool_faults(using_tools, *(each.record for each in branches))),
        turns=tuple(_turns(calls, shares_history, name)),
        unchecked=tuple(unchecked),
    )


def _most_calls(explorer: Explorer) -> int | None:
    """Longer scenarios use up permits and open breakers, which end with a command's process."""
    executor = explorer.executor
    is_limited = executor.subject.calls_are_processes and not executor.conditions.exhaustive
    return _MOST_PROCESSES if is_limited else None


async def _can_be_cancelled(explorer: Explorer, prompt: str) -> bool:
    if not explorer.executor.subject.can_cancel:
        return False
    record = await explorer.rehearse(SLOW, Cancel(0.01), Ask(prompt))
    return any(call.cancelled_at is not None for call in record.calls)


def _tool_faults(*records: Record) -> Iterator[tuple[str, tuple[Fault, ...]]]:
    return ((run.name, run.transport_faults) for record in records for run in record.tool_runs)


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

    def most_calls(wanted: int) -> int:
        return explorer.budget.most_calls(min(wanted, _most_calls(explorer) or wanted))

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
        endpoints = tuple(endpoint_for(name(a.request), [a], [a]) for a in calls[index].attempts)
        after = (*asks[index + 1 :], *asks)[:2]
        yield Turn(before=tuple(asks[:index]), ask=asks[index], after=after, endpoints=endpoints)


async def _obstacle_to_overlap(
    explorer: Explorer, prompts: Sequence[str], healthy: Analysis, shares_history: bool
) -> str:
    subject = explorer.executor.subject
    if not subject.can_overlap:
        return "the program serves one call at a time"
    if subject.learned.borrows:
        return f"each call replaces {subject.learned.borrows}, which the whole process shares"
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
        endpoints.append(replace(endpoint_for(target, healthy, failed), setup=setup))
    return tuple(endpoints), seen


def _by_provider(request: Request) -> str:
    return f"{request.provider}/{request.model or '*'}"


def _by_host(request: Request) -> str:
    host = request.host if ":" in request.host or "." in request.host else f"{request.host}:80"
    return f"{host}/{request.model or '*'}"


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
