"""Infers `Breaker`, from the calls with a new prompt that are kept from a model."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pytest_llmfault._checks.directed.defaults import DOWN
from pytest_llmfault._checks.rules import Breach, count, seconds
from pytest_llmfault._checks.specs.breaker import Breaker
from pytest_llmfault._checks.specs.breaker_events import Counts
from pytest_llmfault._explore.audit.behaviour import Conduct
from pytest_llmfault._explore.audit.bench import Bench, attempts_on
from pytest_llmfault._explore.audit.drafts import Draft, Looser, listed, without
from pytest_llmfault._explore.audit.limits import LONGEST, find_limit
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.scenarios import Action, Ask, Heal, Inject, Outage, Wait
from pytest_llmfault._model.targets import Target

_MOST_FAILURES = 20
# The usual thresholds first, since each that is tried takes a round of calls.
_THRESHOLDS = (range(1, 4), range(4, 11))


def drafts(bench: Bench, conducts: Sequence[Conduct]) -> list[Draft]:
    found: list[Draft] = []
    unguarded: list[str] = []
    providers = {c.target: Target.parse(c.target).provider for c in conducts if not c.is_endless}
    for provider in dict.fromkeys(providers.values()):
        models = [each for each in conducts if providers.get(each.target) == provider]
        probes = [_Probe(bench, each, each.target) for each in models]
        if len(models) > 1 and not probes[0].opens:
            # Under a breaker that they share, one model's replies make up for the other's failures.
            shared = _Probe(bench, models[0], provider)
            probes = [shared] if shared.opens and not any(p.opens for p in probes) else probes
        unguarded += (probe.target for probe in probes if not probe.opens)
        found += filter(None, (probe.draft() for probe in probes if probe.opens))
    if unguarded:
        calls = count(min(_MOST_FAILURES, len(conducts[0].terrain.prompts) - 1), "failed call")
        bench.notes.append(f"No breaker opened on {listed(unguarded)} within {calls}.")
    return found


class _Probe:
    def __init__(self, bench: Bench, conduct: Conduct, target: str) -> None:
        self.target = target
        self._bench, self._conduct = bench, conduct
        self._down, self._heal = Outage(DOWN, target), Heal(target)
        self._calls = min(_MOST_FAILURES + 1, len(conduct.terrain.prompts))
        traffic = self._traffic(self._down, *[None] * self._calls)
        # For each call until the breaker opened, its attempts on the target.
        self._failures = list(itertools.takewhile(bool, traffic))
        self.opens = 0 < len(self._failures) < len(traffic)
        self._opening = (self._down, *[None] * len(self._failures), self._heal)

    def _traffic(self, *moves: Action | None) -> list[list[Attempt]]:
        """Each call's attempts on the target. A move of None is a call with a new prompt."""
        asks: Iterator[Ask] = self._conduct.terrain.asks()
        actions = [move or next(asks) for move in moves]
        record = self._bench.play(*self._conduct.stop.way, *actions).record
        calls = record.calls[len(self._bench.session.opening) :]
        return [attempts_on(self.target, call.attempts) for call in calls]

    def _once_open(self, *moves: Action | None) -> list[list[Attempt]]:
        return self._traffic(*self._opening, *moves)[len(self._failures) :]

    def draft(self) -> Draft | None:
        if not all(self._traffic(*[None] * self._calls)):
            self._bench.notes.append(
                f"No breaker could be seen on {self.target}, since healthy calls pass it by too."
            )
            return None
        reset = find_limit(self._first_let_through)
        if reset is None:
            self._bench.notes.append(
                f"{self.target} is shut out after {count(len(self._failures), 'failed call')}, and "
                f"was not tried again within {seconds(LONGEST)}. No Breaker describes that."
            )
            return None
        wait = Wait(reset + 0.1, since=self.target)
        counts, fail_max = self._counting(wait)
        threshold = self._success_threshold(wait, counts) if fail_max > 1 else 1
        spec = Breaker(
            self.target,
            fail_max=fail_max,
            reset_timeout=reset,
            success_threshold=threshold,
            counts=counts,
        )
        return Draft(spec, self._loosen)

    def _first_let_through(self, times: Sequence[float]) -> int:
        moves = (move for time in times for move in (Wait(time, since=self.target), None))
        return len(list(itertools.takewhile(lambda sent: not sent, self._once_open(*moves))))

    def _counting(self, reset: Wait) -> tuple[Counts, int]:
        """A breaker inside the retries cuts them short, at the latest when a probe fails."""
        (probe,) = self._once_open(reset, self._down, None)
        attempts = [attempt for call in self._failures for attempt in call]
        sdk_calls = [attempt for attempt in attempts if not attempt.sdk_retry]
        stop = self._conduct.stop
        if len(probe) < stop.sdk_attempts:
            return "attempts", len(attempts)
        if len(probe) < stop.attempts or len(self._failures[0]) > stop.attempts:
            return "sdk_calls", len(sdk_calls)
        return "steps", len(self._failures)

    def _success_threshold(self, reset: Wait, counts: Counts) -> int:
        """The fewest successes after which one failure no longer opens it again."""
        size = self._conduct.stop.sdk_attempts if counts == "sdk_calls" else 1
        once = Inject((replace(DOWN, times=size),), self.target)
        failure = (self._down if counts == "steps" else once, None, self._heal)
        for tried in _THRESHOLDS:
            rounds = ((reset, *[None] * successes, *failure, None) for successes in tried)
            traffic = self._once_open(*itertools.chain(*rounds))
            ends = itertools.accumulate(successes + 2 for successes in tried)
            for successes, end in zip(tried, ends, strict=True):
                if traffic[end - 1]:
                    return successes
        return _THRESHOLDS[-1].stop

    def _loosen(self, spec: Breaker, breaches: Sequence[Breach]) -> Looser:
        calls = [None] * (max(spec.fail_max, len(self._failures)) + 1)
        uncounted = [
            fault.kind
            for fault in self._conduct.stop.faults
            if fault.resend == "expected" and all(self._traffic(Outage(fault, self.target), *calls))
        ]
        kinds = list(dict.fromkeys(uncounted))
        if on := without(spec.on, kinds):
            note = (
                f"Breaker's on= leaves out {listed(kinds)}, which never open it on {self.target}."
            )
            return replace(spec, on=on), note
        return None
