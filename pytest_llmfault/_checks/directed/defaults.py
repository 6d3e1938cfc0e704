"""Scenarios for the default rules, which every `verify` plays."""

from collections.abc import Iterator
from dataclasses import replace

from pytest_llmfault import faults
from pytest_llmfault._model.faults import Fault, ReplyEdit, StreamBreak
from pytest_llmfault._model.scenarios import (
    Ask,
    AskTogether,
    Heal,
    Inject,
    Outage,
    Scenario,
    Stop,
    Terrain,
    probe,
)

DOWN = faults.unavailable()


def scenarios(terrain: Terrain) -> Iterator[Scenario]:
    for stop in terrain.stops:
        yield from _every_fault(stop, terrain.ask)
        yield from _retry_after(stop, terrain.ask)
        yield from _later_turns(stop, terrain.ask)
    yield from _several_calls(terrain)
    if terrain.is_async:
        yield from _overlapping_calls(terrain)


def _every_fault(stop: Stop, ask: Ask) -> Iterator[Scenario]:
    for fault in stop.faults:
        yield probe("every fault on every model", *stop.way, Outage(fault, stop.target), ask)
    for fault in _passing_faults(stop):
        yield probe("a fault that passes", *stop.way, Inject((fault,), stop.target), ask)


def _passing_faults(stop: Stop) -> Iterator[Fault]:
    """The faults that may leave something behind to spoil the reply that follows."""
    yield DOWN
    for fault in stop.faults:
        match fault.effect:
            case StreamBreak() if stop.request.stream:
                yield fault
            case ReplyEdit(needs=needs) if needs or not stop.way:
                yield fault


def _retry_after(stop: Stop, ask: Ask) -> Iterator[Scenario]:
    # Either side of the limits at which SDKs and applications stop honouring the header.
    told = [faults.rate_limit(retry_after=seconds) for seconds in (30, 90, 300)]
    for fault in (*told, faults.unavailable(retry_after=30)):
        yield probe("Retry-After", *stop.way, Outage(fault, stop.target), ask)
    for series in ((5, 30, 10), (30, 5, 45), (None, 30, None)):
        script = tuple(faults.rate_limit(retry_after=seconds) for seconds in series)
        yield probe("Retry-After that rises and falls", *stop.way, Inject(script, stop.target), ask)


def _later_turns(stop: Stop, ask: Ask) -> Iterator[Scenario]:
    """A call of several requests can fail when part of its work is done."""
    for done in sorted({1, stop.turns - 1}) if stop.turns > 1 else ():
        passing = [DOWN] if done < stop.turns - 1 else list(_passing_faults(stop))
        lasting = [replace(fault, times=20) for fault in stop.faults]
        for fault in (*passing, *lasting):
            script = Inject((faults.ok(times=done), fault), stop.target)
            yield probe("a fault in a later turn", *stop.way, script, ask)


def _several_calls(terrain: Terrain) -> Iterator[Scenario]:
    asks = terrain.asks()
    ask, other = next(asks), next(asks)
    yield probe("repeated prompts", ask, ask, other, Outage(DOWN), ask)
    yield probe("a new prompt in an outage", ask, Outage(DOWN), other, Heal(), other)
    for first, second in terrain.twins:
        yield probe("long prompts that are nearly alike", Ask(first), Outage(DOWN), Ask(second))
    for fault in (faults.max_tokens(), faults.stream_truncated()):
        if fault in terrain.faults:
            bad = terrain.everywhere(fault)
            yield probe("a bad reply, then an outage", *bad, ask, Heal(), Outage(DOWN), ask)
    # A whole reply shows what words the application puts around one, as a sign of nothing amiss.
    for stop in terrain.stops:
        for fault in (faults.max_tokens(), faults.stream_truncated(), faults.empty_reply()):
            if fault in stop.faults:
                bad = (Outage(fault, stop.target),)
                yield probe("a whole reply, then a bad one", *stop.way, ask, *bad, other)


def _overlapping_calls(terrain: Terrain) -> Iterator[Scenario]:
    if len(terrain.prompts) < 2:
        return
    both = AskTogether(terrain.prompts[:2])
    slow, slower = faults.latency(1), faults.latency(2)
    told = faults.rate_limit(retry_after=30)
    for script in ((slower, slow), (DOWN,), (slow, DOWN), (DOWN, DOWN, slow), (told, DOWN)):
        yield probe("overlapping calls", Inject(script), both)
    yield probe("overlapping calls", Outage(DOWN, terrain.stops[0].target), both)
    again = map(Ask, both.prompts)
    yield probe("overlapping calls", Inject((slower, slow)), both, Outage(DOWN), *again)
