"""Learns which models an application can reach, and how, by playing scenarios on it."""

from collections.abc import Awaitable, Callable, Iterator, Sequence

from pytest_llmfault import _wire, faults
from pytest_llmfault._checks.analysis import Analysis, samples_repeatedly
from pytest_llmfault._checks.analysis.attempts import REQUEST_TIMEOUT
from pytest_llmfault._checks.defaults.replies import BAD_REPLY_ACCEPTED
from pytest_llmfault._explore import prompts as prompting
from pytest_llmfault._explore.player import Player, Run
from pytest_llmfault._explore.session import Session
from pytest_llmfault._harness.evidence import requests_seen
from pytest_llmfault._model.catalogue import KINDS, plain_faults
from pytest_llmfault._model.errors import HarnessError, NotExercised
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.faults import Fault, StreamBreak
from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.scenarios import Ask, Outage, Scenario, Stop, Terrain, probe

__tracebackhide__ = True

Play = Callable[[Scenario], Awaitable[Run]]

# The first that leads past a model becomes the way to the next. An overflow is tried first
# because it takes one request and no time, and leaves the model's breaker closed.
_DETOURS = (faults.context_overflow(), faults.unavailable(), faults.rate_limit())
# Ends the survey of an application that invents a new model name for every attempt.
_MOST_STOPS = 16


async def find_terrains(
    session: Session, given: Sequence[str], *, each_prompt: bool
) -> list[Terrain]:
    """One terrain for each route that the prompts take. None if a healthy call already fails."""
    routes: dict[tuple[str, ...], list[str]] = {}
    for prompt in given if each_prompt else given[:1]:
        record = (await session.play(probe("no fault", Ask(prompt)))).record
        if record.calls[-1].error is not None and session.failures():
            return []
        if any(s.result.is_empty for s in Analysis(record, session.policy.answer).provenance):
            # It hands on no reply at all, which a scenario without a healthy call cannot show.
            session.ignored += (BAD_REPLY_ACCEPTED.id,)
        if samples_repeatedly(record.calls[-1]) and not session.opening:
            # Only a healthy call shows that its repeated requests are no retries.
            session.opening = (Ask(prompt),)
        if record.attempts:
            route = {f"{attempt.host}/{attempt.model}" for attempt in record.attempts}
            routes.setdefault(tuple(sorted(route)), []).append(prompt)
    if not routes:
        raise NotExercised(
            f"verify() had nothing to judge: ask({given[0]!r}) asked no model.\n"
            f"{requests_seen(record)}\n"
            "  If it needs a prompt of its own, pass prompts=[...]. If it answered from a cache "
            "that an earlier test filled, that state leaks: build the cache inside make_app()."
        )
    terrains = []
    for alike in routes.values():
        stops = await _find_stops(session.play, alike[0])
        prompts, twins = await _find_prompts(session.player, alike if each_prompt else given)
        is_async = session.player.is_async
        terrains.append(Terrain(stops=stops, prompts=prompts, twins=twins, is_async=is_async))
    return terrains


async def _find_stops(play: Play, prompt: str) -> tuple[Stop, ...]:
    """Every model that `prompt` reaches, when all is well or when those before it are down."""
    ask = Ask(prompt)
    stops, seen = await _walk(play, ask, _by_provider)
    if len({_by_host(request) for request in seen}) > len({_by_provider(r) for r in seen}):
        stops, _ = await _walk(play, ask, _by_host)  # one model is deployed on several hosts
    return stops


async def _walk(
    play: Play, ask: Ask, name: Callable[[Request], str]
) -> tuple[tuple[Stop, ...], list[Request]]:
    reached: dict[str, tuple[tuple[Outage, ...], list[Attempt]]] = {}
    seen: list[Request] = []

    async def explore(*way: Outage) -> dict[str, list[Attempt]]:
        run = await play(probe("every fault on every model" if way else "no fault", *way, ask))
        attempts: dict[str, list[Attempt]] = {}
        for attempt in run.record.calls[-1].attempts if run.record.calls else ():
            attempts.setdefault(name(attempt.request), []).append(attempt)
            seen.append(attempt.request)
        for target in attempts:
            reached.setdefault(target, (way, attempts[target]))
        return attempts

    await explore()
    stops: list[Stop] = []
    while len(stops) < min(len(reached), _MOST_STOPS):
        target, (way, healthy) = list(reached.items())[len(stops)]
        tried = {fault: await explore(*way, Outage(fault, target)) for fault in _DETOURS}
        failed = tried[faults.unavailable()].get(target, healthy)
        stops.append(
            Stop(
                target=target,
                request=healthy[0].request,
                way=way,
                faults=tuple(_applicable(healthy[0].request)),
                turns=len(healthy),
                attempts=len(failed),
                sdk_attempts=1 + max(attempt.sdk_retry for attempt in failed),
            )
        )
    return tuple(stops), seen


def _by_provider(request: Request) -> str:
    return f"{request.provider}/{request.model or '*'}"


def _by_host(request: Request) -> str:
    host = request.host if ":" in request.host or "." in request.host else f"{request.host}:80"
    return f"{host}/{request.model or '*'}"


def _applicable(request: Request) -> Iterator[Fault]:
    # A proxy's 520 finds the applications that list the statuses they know.
    for fault in (*plain_faults(), REQUEST_TIMEOUT, faults.http(520)):
        if fault.severity and _wire.why_inapplicable(request, fault) is None:
            yield fault
            if request.stream and isinstance(fault.effect, StreamBreak):
                yield KINDS[fault.kind](after=0)


async def _find_prompts(
    player: Player, given: Sequence[str]
) -> tuple[tuple[str, ...], tuple[tuple[str, str], ...]]:
    """The given prompts with the variations of them that the application accepts, and twins.

    An application may take only prompts that it knows, or refuse long ones, and so may a cassette.
    """

    async def accepts(prompt: str) -> bool:
        try:
            record = (await player.play(Scenario((Ask(prompt),)))).record
        except HarnessError:
            return False
        healthy = all(attempt.fault is None for attempt in record.attempts)
        return bool(record.attempts) and healthy and record.calls[0].error is None

    more = prompting.numbered(given)
    prompts = (*given, *more) if more and await accepts(more[0]) else tuple(given)
    pairs = prompting.twins(*prompts[:2]) if len(prompts) > 1 else ()
    return prompts, tuple([pair for pair in pairs if await accepts(pair[0])])
