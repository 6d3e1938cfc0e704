"""The scenarios that take a breaker through its states."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from pytest_llmfault import faults
from pytest_llmfault._analysis.breakers import Counts
from pytest_llmfault._model.catalogue import is_selected
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.profiles import AppProfile, Endpoint
from pytest_llmfault._model.scenarios import (
    Action,
    AskTogether,
    Cancel,
    Heal,
    Inject,
    Outage,
    Scenario,
    Wait,
    scenario_for,
)
from pytest_llmfault._specs.ranges import Seconds, as_range
from pytest_llmfault._specs.spec import DOWN


@dataclass(frozen=True)
class Settings:
    """The arguments of a `Breaker`."""

    target: str
    fail_max: int
    reset_timeout: Seconds
    success_threshold: int
    counts: Counts
    on: Iterable[str] | None
    probes: int | None


def for_breaker(spec: Settings, profile: AppProfile) -> Iterator[Scenario]:
    endpoints = profile.matching(spec.target)
    if not endpoints:
        return
    endpoint = endpoints[0]
    driver = _Driver(spec, endpoint, profile)
    for clause, actions in (*_opening(driver), *_closing(driver), *_probes(driver)):
        yield endpoint.scenario(clause, *actions)
    if endpoint in profile.endpoints:
        yield from _other_providers(driver, profile)
    if profile.can_overlap:
        for clause, actions in _overlaps(driver):
            yield endpoint.scenario(clause, *actions)


_Actions = list[Action]


class _Driver:
    """Builds the actions that take a breaker from one state to the next, each on a new prompt."""

    def __init__(self, spec: Settings, endpoint: Endpoint, profile: AppProfile) -> None:
        self.spec, self.endpoint = spec, endpoint
        on = tuple(spec.on or ["expected"])
        self.counted = [f for f in endpoint.faults if is_selected(f, on)]
        self.others = [f for f in endpoint.faults if f not in self.counted]
        self.failure = DOWN if DOWN in self.counted or not self.counted else self.counted[0]
        self.counted_classes = profile.one_of_each_class(self.counted, *endpoint.stages)
        self.can_cancel = profile.can_cancel
        self._new_calls = profile.new_calls()
        earliest, latest = as_range(spec.reset_timeout)
        margin = min(0.1, latest / 10)
        self.almost = Wait(round(max(earliest - margin, 0), 6), since=spec.target)
        self.reset = Wait(round(latest + margin, 6), since=spec.target)
        self.halfway = round(earliest / 2, 6)

    def ask(self, times: int = 1) -> _Actions:
        return list(itertools.islice(self._new_calls, times))

    def together(self, calls: int, *script: Fault) -> _Actions:
        calls_at_once = AskTogether(
            tuple(ask.prompt for ask in itertools.islice(self._new_calls, calls))
        )
        return [Inject(script, self.spec.target), calls_at_once, Heal(self.spec.target)]

    def fail(self, times: int = 1) -> _Actions:
        return self.fail_with([self.failure] * times)

    def open(self) -> _Actions:
        return self.fail(self.spec.fail_max)

    def fail_with(self, series: Sequence[Fault]) -> _Actions:
        """Causes one failure, as the breaker counts them, for each fault."""
        target = self.spec.target
        runs = [(fault, len(list(same))) for fault, same in itertools.groupby(series)]
        if self.spec.counts == "steps":
            return [
                action
                for fault, times in runs
                for action in (Outage(fault, target), *self.ask(times), Heal(target))
            ]
        size = self.endpoint.sdk_attempts if self.spec.counts == "sdk_calls" else 1
        retried = all(fault.resend == "expected" for fault in series)
        script = tuple(replace(f, times=times * (size if retried else 1)) for f, times in runs)
        calls = math.ceil(len(series) * size / self.endpoint.attempts) if retried else len(series)
        return [Inject(script, target), *self.ask(calls), Heal(target)] if script else []


def _opening(driver: _Driver) -> Iterator[tuple[str, _Actions]]:
    fail_max = driver.spec.fail_max
    short = [*driver.fail(fail_max - 1), *driver.ask()]
    yield "one failure short of fail_max", [*short, *driver.fail(fail_max - 1), *driver.ask()]
    yield "exactly fail_max failures", [*driver.open(), *driver.ask()]
    # Faults come in groups of fail_max, so the breaker stays closed if any one is not counted.
    for start in range(0, len(driver.counted), fail_max):
        group = (driver.counted[start:] + [driver.failure] * fail_max)[:fail_max]
        yield "each kind of failure counts", [*driver.fail_with(group), *driver.ask()]
    own = (faults.context_overflow(), faults.content_filter(), faults.bad_request())
    for fault in own:
        if fault in driver.endpoint.faults:
            yield "a caller's errors", [*driver.fail_with([fault] * fail_max), *driver.ask()]


def _closing(driver: _Driver) -> Iterator[tuple[str, _Actions]]:
    spec = driver.spec

    def stays_open() -> _Actions:
        return [*driver.ask(), driver.almost, *driver.ask(), driver.reset]

    yield "either side of reset_timeout", [*driver.open(), *stays_open(), *driver.ask()]
    actions = [*driver.open(), driver.reset, *driver.ask(spec.success_threshold)]
    actions += [*driver.fail(spec.fail_max - 1), *driver.ask(), *driver.open(), *stays_open()]
    yield "exactly success_threshold successes", [*actions, *driver.ask()]
    actions = [*driver.open(), driver.reset]
    for _ in range(2):  # twice, since the first round's successes must be forgotten
        actions += [*driver.ask(spec.success_threshold - 1), *driver.fail(), *stays_open()]
    yield "one success short of success_threshold", [*actions, *driver.ask()]


def _probes(driver: _Driver) -> Iterator[tuple[str, _Actions]]:
    """Fails the probe with many faults in one scenario, because opening a breaker is slow."""
    actions = driver.open()
    for fault in driver.counted_classes:
        actions += [driver.reset, *driver.fail_with([fault]), *driver.ask()]
    yield "each kind of fault on the probe", actions
    # A fault that is not counted may reopen the breaker or not, but must not jam it. One fault
    # stands for all those that differ from it only in their wording.
    actions = driver.open()
    for fault in {(type(f.effect), f.severity): f for f in driver.others}.values():
        actions += [driver.reset, *driver.fail_with([fault]), driver.reset]
        actions += driver.open() if driver.spec.success_threshold <= 1 else driver.fail()
    yield "each kind of fault on the probe", [*actions, driver.reset, *driver.ask()]


def _overlaps(driver: _Driver) -> Iterator[tuple[str, _Actions]]:
    spec, down = driver.spec, replace(driver.failure, times=None)
    callers = (spec.probes or 1) + 2

    def half_open() -> _Actions:
        return [*driver.open(), *driver.ask(), driver.reset]

    def recovery() -> _Actions:
        return [*driver.ask(), driver.reset, *driver.ask(spec.success_threshold + 1)]

    slow = faults.latency(min(0.5, driver.halfway), times=callers)
    actions = half_open()
    # Each round is a new chance to let too many through, until enough probes have succeeded.
    for _ in range(min(spec.success_threshold, 2)):
        actions += driver.together(callers, slow)
    yield "calls that overlap the probe", [*actions, *driver.ask(2)]
    actions = [*half_open(), *driver.together(callers, down), *recovery()]
    yield "calls that overlap a probe that fails", actions
    if driver.can_cancel:
        slow_probe = Inject((faults.latency(5),), spec.target), Cancel(1), *driver.ask()
        yield (
            "a probe whose caller leaves",
            [*half_open(), *slow_probe, Heal(spec.target), *recovery()],
        )
    # The first call is still out when the failures of the others open the breaker.
    for late in (faults.latency(driver.halfway), faults.hang()):
        actions = [*driver.together(spec.fail_max + 1, late, down), *recovery()]
        yield "a slow call that overlaps the trip", actions


def _other_providers(driver: _Driver, profile: AppProfile) -> Iterator[Scenario]:
    spec, guarded = driver.spec, profile.matching(driver.spec.target)
    if profile.other_routes:
        actions = [*driver.open(), *driver.ask(), *profile.other_routes]
        yield driver.endpoint.scenario("prompts for other models while it is open", *actions)
    others = [endpoint for endpoint in profile.endpoints if endpoint not in guarded]
    if not others:
        return
    down = [endpoint.outage(driver.failure) for endpoint in others]
    healed = [Heal(endpoint.target) for endpoint in others]
    actions = [
        *down,
        *driver.fail(spec.fail_max - 1),
        *healed,
        *driver.endpoint.setup,
        *driver.ask(),
    ]
    yield scenario_for("other providers' failures do not count", *actions)
