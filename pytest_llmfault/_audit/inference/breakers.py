"""Infers `Breaker` by watching when calls with new prompts stop reaching a model."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pytest_llmfault._analysis.breakers import Counts
from pytest_llmfault._analysis.wording import count, seconds
from pytest_llmfault._audit.behaviour import Behaviour
from pytest_llmfault._audit.inference.drafts import Draft, WeakerSpec, join_names, without
from pytest_llmfault._audit.inference.limits import LONGEST, find_limit
from pytest_llmfault._audit.prober import Prober, attempts_on
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.scenarios import Action, Ask, Heal, Inject, Outage, Wait
from pytest_llmfault._model.targets import Target
from pytest_llmfault._specs.breaker.spec import Breaker
from pytest_llmfault._specs.spec import DOWN

_MOST_FAILURES = 20
_PAST_RESET = 0.1  # Waiting this much longer than the reset timeout is sure to be past it.
# The usual success thresholds are tried first, because each one takes a round of calls.
_THRESHOLDS = (range(1, 4), range(4, 11))


def drafts(prober: Prober, behaviours: Sequence[Behaviour]) -> list[Draft]:
    found: list[Draft] = []
    unguarded: list[str] = []
    providers = {c.target: Target.parse(c.target).provider for c in behaviours if not c.is_endless}
    for provider in dict.fromkeys(providers.values()):
        models = [each for each in behaviours if providers.get(each.target) == provider]
        probes = [_BreakerExperiment(prober, each, each.target) for each in models]
        if len(models) > 1 and not probes[0].opens:
            # A shared breaker never opens for one model: the others' successes reset its count.
            shared = _BreakerExperiment(prober, models[0], provider)
            probes = [shared] if shared.opens and not any(p.opens for p in probes) else probes
        unguarded += (probe.target for probe in probes if not probe.opens)
        found += filter(None, (probe.draft() for probe in probes if probe.opens))
    if unguarded:
        calls = count(min(_MOST_FAILURES, len(behaviours[0].profile.prompts) - 1), "failed call")
        prober.notes.append(f"No breaker opened on {join_names(unguarded)} within {calls}.")
    return found


class _BreakerExperiment:
    def __init__(self, prober: Prober, behaviour: Behaviour, target: str) -> None:
        self.target = target
        self._prober, self._behaviour = prober, behaviour
        self._down, self._heal = Outage(DOWN, target), Heal(target)
        self._calls = min(_MOST_FAILURES + 1, len(behaviour.profile.prompts))
        traffic = self._traffic(self._down, *[None] * self._calls)
        # This holds the attempts on the target of each call before the breaker opened.
        self._failures = list(itertools.takewhile(bool, traffic))
        # A call that is stuck sends nothing either, and is no sign of a breaker.
        self.opens = 0 < len(self._failures) < len(traffic) and not self._was_halted
        self._opening = (self._down, *[None] * len(self._failures), self._heal)

    def _traffic(self, *actions: Action | None) -> list[list[Attempt]]:
        """Returns each call's attempts on the target. None stands for a call with a new prompt."""
        new_calls: Iterator[Ask] = self._behaviour.profile.new_calls()
        played = [action or next(new_calls) for action in actions]
        record = self._prober.play(*self._behaviour.endpoint.setup, *played).record
        self._was_halted = record.halt is not None
        sent = [attempts_on(self.target, call.attempts) for call in record.calls]
        return sent + [[]] * (actions.count(None) - len(sent))  # A halt ends a scenario early.

    def _once_open(self, *actions: Action | None) -> list[list[Attempt]]:
        return self._traffic(*self._opening, *actions)[len(self._failures) :]

    def draft(self) -> Draft | None:
        if not all(self._traffic(*[None] * self._calls)):
            self._prober.notes.append(
                f"No breaker could be seen on {self.target}, since healthy calls pass it by too."
            )
            return None
        reset = find_limit(self._first_let_through)
        if reset is None:
            self._prober.notes.append(
                f"{self.target} is shut out after {count(len(self._failures), 'failed call')}, and "
                f"was not tried again within {seconds(LONGEST)}. The policy cannot state that."
            )
            return None
        wait = Wait(reset + _PAST_RESET, since=self.target)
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
        actions = (each for time in times for each in (Wait(time, since=self.target), None))
        return len(list(itertools.takewhile(lambda sent: not sent, self._once_open(*actions))))

    def _counting(self, reset: Wait) -> tuple[Counts, int]:
        """Finds what the breaker counts as one failure, and how many of those open it.

        A breaker inside the retries cuts them short, at the latest when its probe fails.
        """
        (probe,) = self._once_open(reset, self._down, None)
        attempts = [attempt for call in self._failures for attempt in call]
        sdk_calls = [attempt for attempt in attempts if not attempt.sdk_retry]
        endpoint = self._behaviour.endpoint
        if len(probe) < endpoint.sdk_attempts:
            return "attempts", len(attempts)
        if len(probe) < endpoint.attempts or len(self._failures[0]) > endpoint.attempts:
            return "sdk_calls", len(sdk_calls)
        return "steps", len(self._failures)

    def _success_threshold(self, reset: Wait, counts: Counts) -> int:
        """Finds the fewest successes after which one failure no longer opens the breaker."""
        size = self._behaviour.endpoint.sdk_attempts if counts == "sdk_calls" else 1
        once = Inject((replace(DOWN, times=size),), self.target)
        failure = (self._down if counts == "steps" else once, None, self._heal)
        for tried in _THRESHOLDS:
            rounds = ((reset, *[None] * successes, *failure, None) for successes in tried)
            traffic = self._once_open(*itertools.chain(*rounds))
            # Each round is its successes, one failing call, and one call to see if it is open.
            ends = itertools.accumulate(successes + 2 for successes in tried)
            for successes, end in zip(tried, ends, strict=True):
                if traffic[end - 1]:
                    return successes
        return _THRESHOLDS[-1].stop

    def _loosen(self, spec: Breaker, findings: Sequence[Finding]) -> WeakerSpec:
        calls = [None] * (max(spec.fail_max, len(self._failures)) + 1)
        uncounted = [
            fault.kind
            for fault in self._behaviour.endpoint.faults
            if fault.resend == "expected" and all(self._traffic(Outage(fault, self.target), *calls))
        ]
        kinds = list(dict.fromkeys(uncounted))
        if on := without(spec.on, kinds):
            names = join_names(kinds)
            note = f"The breaker on {self.target} ignores {names}, which never open it."
            return replace(spec, on=on), note
        return None
