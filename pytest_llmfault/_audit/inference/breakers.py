"""Infers `Breaker` by watching when calls with new prompts stop reaching a model."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pytest_llmfault._analysis.breakers import Counts
from pytest_llmfault._analysis.wording import count, seconds
from pytest_llmfault._audit.behaviour import Behaviour, attempts_on
from pytest_llmfault._audit.inference.kinds import join_names, name_kinds, without
from pytest_llmfault._audit.inference.limits import LONGEST
from pytest_llmfault._audit.inference.pins import ENDS, Pin
from pytest_llmfault._audit.inference.prober import Prober
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.scenarios import Action, Ask, Heal, Inject, Outage, Wait
from pytest_llmfault._model.targets import Target
from pytest_llmfault._specs.breaker.spec import Breaker
from pytest_llmfault._specs.ranges import Range
from pytest_llmfault._specs.spec import DOWN

_MOST_FAILURES = 20
_MOST_SUCCESSES = 10
_STEPS = (LONGEST, 600, 60, 10, 1)  # The reset timeout is narrowed down in these steps of seconds.


def infer(prober: Prober, behaviours: Sequence[Behaviour]) -> list[Breaker]:
    found: list[Breaker] = []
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
        found += filter(None, (probe.spec() for probe in probes if probe.opens))
    if unguarded and len(behaviours[0].profile.prompts) > 1:  # With one input, none was tried.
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

    def _traffic(self, *actions: Action | None, pin: Pin | None = None) -> list[list[Attempt]]:
        """Returns each call's attempts on the target. None stands for a call with a new prompt."""
        new_calls: Iterator[Ask] = self._behaviour.profile.new_calls()
        played = [action or next(new_calls) for action in actions]
        record = self._prober.play(*self._behaviour.endpoint.setup, *played, pin=pin).record
        self._was_halted = record.halt is not None
        sent = [attempts_on(self.target, call.attempts) for call in record.calls]
        return sent + [[]] * (actions.count(None) - len(sent))  # A halt ends a scenario early.

    def _once_open(self, *actions: Action | None, pin: Pin | None = None) -> list[list[Attempt]]:
        return self._traffic(*self._opening, *actions, pin=pin)[len(self._failures) :]

    def spec(self) -> Breaker | None:
        if not all(self._traffic(*[None] * self._calls)):
            self._prober.notes.append(
                f"No breaker could be seen on {self.target}, since healthy calls pass it by too."
            )
            return None
        reset = self._reset_timeout()
        if reset is None:
            self._prober.notes.append(
                f"{self.target} is shut out after {count(len(self._failures), 'failed call')}, and "
                f"was not tried again within {seconds(LONGEST)}. The policy cannot state that."
            )
            return None
        past_reset = Wait(reset[1] + 1, since=self.target)
        counts, fail_max = self._counting(past_reset)
        threshold = self._success_threshold(past_reset, counts) if fail_max > 1 else 1
        if threshold is None:
            self._prober.notes.append(
                f"The breaker on {self.target} is left out, since {_MOST_SUCCESSES} successes did "
                "not close it."
            )
            return None
        if uncounted := self._uncounted_faults(fail_max):
            kinds = name_kinds(uncounted)
            self._prober.notes.append(f"The breaker on {self.target} does not count {kinds}.")
        return Breaker(
            self.target,
            fail_max=fail_max,
            reset_timeout=reset,
            success_threshold=threshold,
            counts=counts,
            on=without(None, uncounted),
        )

    def _reset_timeout(self) -> Range | None:
        """Returns a time at which it always refused a call, and one at which it never did."""
        if (usual := self._time_of_first_probe(pin=None)) is None:
            return None
        times = [*usual]
        for pin in ENDS:  # The timeout may have jitter.
            if self._refusals(usual, pin) != 1:
                times += self._time_of_first_probe(pin) or ()
        return min(times), max(times)

    def _time_of_first_probe(self, pin: Pin | None) -> tuple[int, int] | None:
        """Opening a breaker takes many requests, so each scenario tries several times in turn."""
        refused_at = 0
        for span, step in itertools.pairwise(_STEPS):
            times = range(refused_at + step, refused_at + span + 1, step)
            refused_at += self._refusals(times, pin) * step
            if refused_at >= LONGEST:
                return None
        return refused_at, refused_at + _STEPS[-1]

    def _refusals(self, times: Sequence[int], pin: Pin | None) -> int:
        """Makes a call at each time after it opened, and counts those before the first probe."""
        actions = (each for time in times for each in (Wait(time, since=self.target), None))
        traffic = self._once_open(*actions, pin=pin)
        return len(list(itertools.takewhile(lambda sent: not sent, traffic)))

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

    def _success_threshold(self, reset: Wait, counts: Counts) -> int | None:
        """Finds the fewest successes after which one failure no longer opens the breaker."""
        size = self._behaviour.endpoint.sdk_attempts if counts == "sdk_calls" else 1
        once = Inject((replace(DOWN, times=size),), self.target)
        failure = (self._down if counts == "steps" else once, None, self._heal)
        for successes in range(1, _MOST_SUCCESSES + 1):
            if self._once_open(reset, *[None] * successes, *failure, None)[-1]:
                return successes
        return None

    def _uncounted_faults(self, fail_max: int) -> list[Fault]:
        """Tries a fault for each call that it takes to open, and each alone only if that fails."""

        def opens(series: Sequence[Fault]) -> bool:
            calls = ((Outage(fault, self.target), None, self._heal) for fault in series)
            return not all(self._traffic(*itertools.chain(*calls), None))

        usual = [fault for fault in self._behaviour.endpoint.faults if fault.resend == "expected"]
        calls = len(self._failures)
        uncounted: list[Fault] = []
        for start in range(0, len(usual), calls):
            group = usual[start : start + calls]
            if not opens([*group, *[DOWN] * (calls - len(group))]):
                uncounted += (fault for fault in group if not opens([fault] * max(fail_max, calls)))
        return uncounted
