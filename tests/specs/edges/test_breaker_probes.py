"""Breakers whose calls overlap: probes, and slow requests from before the trip."""

import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import pybreaker
import pytest

from pytest_llmfault import LLMFault, faults
from pytest_llmfault.specs import Breaker, Fallback
from tests.sdks import httpx, user
from tests.specs.apps import chain, claude, gpt
from tests.specs.edges.support import UNSEEN, cases, only_finding, verdict

SPEC = Breaker("openai/gpt-4o", fail_max=2, reset_timeout=30, probes=1)
CHAIN = Fallback("openai/gpt-4o", "anthropic")
STAMPEDE = ["breaker-too-many-probes"]


class Shut(Exception):
    pass


@dataclass
class Circuit:
    """`late` is what it does with the outcome of a request from before its last change."""

    fail_max: int = 2
    success_threshold: int = 1
    probes: int | None = 1
    late: str = "ignored"  # or "counted" by the present state, or by the state "at the start"
    opened: float | None = None
    failures = successes = out = changes = 0

    @contextmanager
    def guard(self):
        is_probe, changes = self.opened is not None, self.changes
        if is_probe and (time.monotonic() - self.opened < 30 or self.out == self.probes):
            raise Shut
        self.out += is_probe
        try:
            yield
        except Exception:
            self.hear(False, is_probe, changes)
            raise
        else:
            self.hear(True, is_probe, changes)
        finally:
            self.make_room(is_probe)

    def make_room(self, is_probe):
        self.out -= is_probe

    def hear(self, is_ok, is_probe, changes):
        if self.late == "ignored" and changes != self.changes:
            return
        if self.late == "counted":
            is_probe = self.opened is not None
        self.failures = 0 if is_ok else self.failures + 1
        self.successes += is_ok and is_probe
        if not is_ok and (is_probe or self.failures >= self.fail_max):
            self.change(time.monotonic())
        elif self.successes >= self.success_threshold:
            self.change(None)

    def change(self, opened):
        self.opened, self.failures, self.successes = opened, 0, 0
        self.changes += 1


class AnyoneMakesRoom(Circuit):
    def make_room(self, is_probe):
        self.out = 0


def on_threads(llmfault, guard, starts):
    ask = chain(guard(gpt), claude)

    def call(number, start):
        time.sleep(start)
        llmfault.run(ask, f"Question {number}")

    with ThreadPoolExecutor(len(starts)) as pool:
        list(pool.map(call, range(len(starts)), starts))


def on_a_loop(llmfault, guard, starts, first=None, before=0, after=0):
    """A call may ask the model `first`, and pause on either side of the guarded request."""
    client = httpx.AsyncClient(timeout=40)

    async def send(url, model, prompt):
        body = {"model": model, "messages": user(prompt), "max_tokens": 99}
        return (await client.post(url, json=body)).raise_for_status().text

    async def ask(prompt):
        openai = "https://api.openai.com/v1/chat/completions"
        if first:
            await send(openai, first, f"Classify: {prompt}")
        with suppress(Shut, httpx.HTTPError), guard():
            await asyncio.sleep(before)
            try:
                return await send(openai, "gpt-4o", prompt)
            finally:
                await asyncio.sleep(after)
        return await send("https://api.anthropic.com/v1/messages", "claude-x", prompt)

    async def call(number, start):
        await asyncio.sleep(start)
        await llmfault.arun(ask, f"Question {number}")

    async def play():
        await asyncio.gather(*map(call, range(len(starts)), starts))

    asyncio.run(play())


def sync(llmfault, circuit, starts):
    on_threads(llmfault, lambda ask: lambda prompt: circuit.guard()(ask)(prompt), starts)


def not_sync(llmfault, circuit, starts):
    on_a_loop(llmfault, circuit.guard, starts)


def script(llmfault, *entries):
    entries = (faults.latency(e) if isinstance(e, int | float) else e for e in entries)
    llmfault.inject(*entries, target=SPEC.target)


DOWN = faults.unavailable(times=2)
CROWD = [0, 1, 2, 40, 40, 40, 40, 50]


@pytest.mark.parametrize("play", [sync, not_sync])
@cases(
    ("has", "claims", "rules"),
    {
        "one": (1, 1, []),
        "two": (2, 2, []),
        "fewer than it may": (1, 2, []),
        "one too many": (2, 1, STAMPEDE),
        "a stampede": (None, 3, STAMPEDE),
        "no limit claimed": (None, None, []),
        "a limit that is not claimed": (1, None, []),
    },
)
def test_how_many_probes_are_out(llmfault, play, has, claims, rules):
    llmfault.simulate(latency=0.5)
    script(llmfault, DOWN)
    play(llmfault, Circuit(probes=has), CROWD)
    assert verdict(llmfault, replace(SPEC, probes=claims), CHAIN) == rules


def test_the_finding_names_the_probes(llmfault):
    script(llmfault, DOWN, 5)
    not_sync(llmfault, Circuit(probes=None), [0, 1, 2, 40, 41])
    finding = only_finding(llmfault, SPEC)
    assert finding.expected == "at most 1 request to openai/gpt-4o at once while half-open"
    assert finding.observed == "#7 was sent while #6 had not ended"


def test_pybreaker_holds_its_lock_and_so_probes_one_at_a_time(llmfault):
    script(llmfault, DOWN, 0.5)
    on_threads(llmfault, pybreaker.CircuitBreaker(fail_max=2, reset_timeout=30), CROWD)
    assert verdict(llmfault, SPEC, CHAIN) == []


def test_but_not_as_a_context_manager(llmfault):
    breaker = pybreaker.CircuitBreaker(fail_max=2, reset_timeout=30)
    llmfault.simulate(latency=0.5)
    script(llmfault, DOWN)
    on_threads(llmfault, lambda ask: lambda prompt: breaker.calling()(ask)(prompt), CROWD)
    assert verdict(llmfault, replace(SPEC, probes=None), CHAIN) == []
    assert verdict(llmfault, SPEC, CHAIN) == STAMPEDE


@pytest.mark.parametrize("latency", [0, 1])
@pytest.mark.parametrize("first", [None, "gpt-4o-mini"])
def test_a_call_that_is_refused_during_the_probe_shows_the_breaker(llmfault, first, latency):
    llmfault.simulate(latency=latency)
    script(llmfault, "unavailable")
    on_a_loop(llmfault, Circuit(fail_max=1).guard, [0, 40, 40], first)
    assert verdict(llmfault, replace(SPEC, fail_max=1)) == []


@cases(("circuit", "rules"), {"kept": (Circuit, []), "given away": (AnyoneMakesRoom, STAMPEDE)})
def test_the_probes_place_when_a_request_from_before_the_trip_fails(llmfault, circuit, rules):
    script(llmfault, "hang", DOWN, 10)
    not_sync(llmfault, circuit(), [0, 1, 2, 3, 35, 41, 50])
    assert verdict(llmfault, SPEC) == rules


def test_a_slow_request_from_before_the_trip_is_no_probe(llmfault):
    script(llmfault, 39, DOWN, 1)
    not_sync(llmfault, Circuit(), [0, 1, 2, 3, 35, 37])
    assert verdict(llmfault, SPEC) == []


def test_a_slow_request_does_not_hide_an_early_probe(llmfault):
    script(llmfault, 39, DOWN)
    not_sync(llmfault, Circuit(), [0, 1, 2, 3, 35])
    assert verdict(llmfault, replace(SPEC, reset_timeout=60)) == ["breaker-probed-early"]


@cases(("leaks", "rules"), {"makes room": (False, []), "jams": (True, ["breaker-probe-missing"])})
def test_a_probe_whose_caller_leaves(llmfault, leaks, rules):
    circuit = Circuit()
    script(llmfault, DOWN, "hang")
    on_a_loop(llmfault, circuit.guard, [0, 1, 2])
    llmfault.cancel(1)
    on_a_loop(llmfault, circuit.guard, [40])
    circuit.out += leaks
    on_a_loop(llmfault, circuit.guard, [40] * 4)
    assert verdict(llmfault, SPEC) == rules


@pytest.mark.parametrize(("probes", "rules"), [(1, []), (None, STAMPEDE)])
def test_the_probes_of_a_service(llmfault, probes, rules):
    circuit, client = Circuit(probes=probes), httpx.AsyncClient()

    async def ask(prompt):
        gpt(prompt)
        with circuit.guard():
            (await client.get("https://stock.test", params={"q": prompt})).raise_for_status()

    llmfault.service("stock", "https://stock.test", reply={})
    llmfault.inject(DOWN, faults.latency(1), target="service/stock")
    for prompt in "abc":
        llmfault.run(ask, prompt)
    llmfault.clock.advance(31)
    llmfault.load(ask, clients=2)
    assert verdict(llmfault, replace(SPEC, target="service/stock")) == rules


@pytest.mark.parametrize("probes", [0, -1, 1.5, "1"])
def test_probes_must_be_a_count(probes):
    with pytest.raises((TypeError, ValueError), match="probes"):
        replace(SPEC, probes=probes)


def judge_random_traffic(seed):
    draw = random.Random(seed)
    settings = {
        "fail_max": draw.randint(1, 3),
        "success_threshold": draw.randint(1, 3),
        "probes": draw.choice([None, 1, 2]),
    }
    circuit = Circuit(**settings, late=draw.choice(["ignored", "counted", "at the start"]))
    waves, delays = [0, 10, 20, 45, 80, 120], [0, 0, 1, 7]
    starts = sorted(draw.choice(waves) + draw.choice(delays) for _ in range(20))
    pauses = {name: draw.choice([0, 0, 2]) for name in ("before", "after")}
    with LLMFault(allow_unfired=True) as llmfault:
        llmfault.simulate(latency=draw.choice([0, 1]))
        script(llmfault, *draw.choices(["unavailable", "ok", "hang", 3, 35], [5, 1, 2, 1, 1], k=20))
        on_a_loop(llmfault, circuit.guard, starts, draw.choice([None, "gpt-4o-mini"]), **pauses)
        found = verdict(llmfault, replace(SPEC, **settings), CHAIN)
        return found, f"{circuit}\n{pauses}\n{llmfault.history.timeline()}"


@pytest.mark.parametrize("seed", range(20))
def test_no_correct_breaker_is_accused_however_its_calls_overlap(seed):
    found, story = judge_random_traffic(seed)
    assert found in ([], UNSEEN), story
