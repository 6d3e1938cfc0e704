"""Scenarios for `Breaker`."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from pytest_llmfault import faults
from pytest_llmfault._checks.directed.defaults import DOWN
from pytest_llmfault._model.catalogue import is_selected
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.scenarios import (
    Action,
    AskTogether,
    Heal,
    Inject,
    Outage,
    Scenario,
    Stop,
    Terrain,
    Wait,
    probe,
)

if TYPE_CHECKING:
    from pytest_llmfault._checks.specs.breaker import Breaker

_Moves = list[Action]


class _Driver:
    """The moves that take a breaker from one state to the next, each on a new prompt."""

    def __init__(self, spec: "Breaker", stop: Stop, terrain: Terrain) -> None:
        self.spec, self.stop = spec, stop
        self.counted = [f for f in stop.faults if is_selected(f, tuple(spec.on or ["expected"]))]
        self.others = [f for f in stop.faults if f not in self.counted]
        self.failure = DOWN if DOWN in self.counted or not self.counted else self.counted[0]
        self._asks = terrain.asks()
        margin = min(0.1, spec.reset_timeout / 10)
        self.almost = Wait(round(spec.reset_timeout - margin, 6), since=spec.target)
        self.reset = Wait(round(spec.reset_timeout + margin, 6), since=spec.target)

    def ask(self, times: int = 1) -> _Moves:
        return list(itertools.islice(self._asks, times))

    def fail(self, times: int = 1) -> _Moves:
        return self.fail_with([self.failure] * times)

    def open(self) -> _Moves:
        return self.fail(self.spec.fail_max)

    def fail_with(self, series: Sequence[Fault]) -> _Moves:
        """One failure, as the breaker counts them, for each fault."""
        target = self.spec.target
        runs = [(fault, len(list(same))) for fault, same in itertools.groupby(series)]
        if self.spec.counts == "steps":
            return [
                move
                for fault, times in runs
                for move in (Outage(fault, target), *self.ask(times), Heal(target))
            ]
        size = self.stop.sdk_attempts if self.spec.counts == "sdk_calls" else 1
        retried = all(fault.resend == "expected" for fault in series)
        script = tuple(replace(f, times=times * (size if retried else 1)) for f, times in runs)
        calls = math.ceil(len(series) * size / self.stop.attempts) if retried else len(series)
        return [Inject(script, target), *self.ask(calls), Heal(target)] if script else []


def scenarios(spec: "Breaker", terrain: Terrain) -> Iterator[Scenario]:
    for stop in terrain.matching(spec.target)[:1]:
        drive = _Driver(spec, stop, terrain)
        for clause, moves in (*_opening(drive), *_closing(drive), *_probes(drive)):
            yield probe(clause, *stop.way, *moves)
        yield from _other_providers(drive, terrain)
        if terrain.is_async:
            crowd = AskTogether(terrain.prompts[-3:])
            slow = Inject((faults.latency(0.5),), spec.target)
            moves = [*drive.open(), drive.reset, slow, crowd, *drive.ask(2)]
            yield probe("calls that overlap the probe", *stop.way, *moves)


def _opening(drive: _Driver) -> Iterator[tuple[str, _Moves]]:
    fail_max = drive.spec.fail_max
    short = [*drive.fail(fail_max - 1), *drive.ask()]
    yield "one failure short of fail_max", [*short, *drive.fail(fail_max - 1), *drive.ask()]
    yield "exactly fail_max failures", [*drive.open(), *drive.ask()]
    # In groups of fail_max: if one kind of a group does not count, the breaker stays closed.
    for start in range(0, len(drive.counted), fail_max):
        group = (drive.counted[start:] + [drive.failure] * fail_max)[:fail_max]
        yield "each kind of failure counts", [*drive.fail_with(group), *drive.ask()]
    for fault in (faults.context_overflow(), faults.content_filter(), faults.bad_request()):
        yield "a caller's errors", [*drive.fail_with([fault] * fail_max), *drive.ask()]


def _closing(drive: _Driver) -> Iterator[tuple[str, _Moves]]:
    spec = drive.spec

    def stays_open() -> _Moves:
        return [*drive.ask(), drive.almost, *drive.ask(), drive.reset]

    yield "either side of reset_timeout", [*drive.open(), *stays_open(), *drive.ask()]
    moves = [*drive.open(), drive.reset, *drive.ask(spec.success_threshold)]
    moves += [*drive.fail(spec.fail_max - 1), *drive.ask(), *drive.open(), *stays_open()]
    yield "exactly success_threshold successes", [*moves, *drive.ask()]
    moves = [*drive.open(), drive.reset]
    for _ in range(2):  # twice, since the first round's successes must be forgotten
        moves += [*drive.ask(spec.success_threshold - 1), *drive.fail(), *stays_open()]
    yield "one success short of success_threshold", [*moves, *drive.ask()]


def _probes(drive: _Driver) -> Iterator[tuple[str, _Moves]]:
    """One scenario for many kinds, because opening the breaker is what takes the time."""
    moves = drive.open()
    for fault in drive.counted:
        moves += [drive.reset, *drive.fail_with([fault]), *drive.ask()]
    yield "each kind of fault on the probe", moves
    # Such a probe may reopen the breaker or not, but it must not jam it. Faults that differ only
    # in their wording meet the same fate.
    moves = drive.open()
    for fault in {(type(f.effect), f.severity): f for f in drive.others}.values():
        moves += [drive.reset, *drive.fail_with([fault]), drive.reset]
        moves += drive.open() if drive.spec.success_threshold <= 1 else drive.fail()
    yield "each kind of fault on the probe", [*moves, drive.reset, *drive.ask()]


def _other_providers(drive: _Driver, terrain: Terrain) -> Iterator[Scenario]:
    spec, guarded = drive.spec, terrain.matching(drive.spec.target)
    others = [stop for stop in terrain.stops if stop not in guarded]
    if not others:
        return
    down = [Outage(drive.failure, stop.target) for stop in others]
    healed = [Heal(stop.target) for stop in others]
    moves = [*down, *drive.fail(spec.fail_max - 1), *healed, *drive.stop.way, *drive.ask()]
    yield probe("other providers' failures do not count", *moves)
