"""Infers `Retry`: the attempts, the waits, the deadline and the longest Retry-After."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from pytest_llmfault import faults
from pytest_llmfault._analysis.attempts import retry_after_of
from pytest_llmfault._analysis.steps import Resend, RetrySequence
from pytest_llmfault._analysis.wording import seconds
from pytest_llmfault._audit.behaviour import Behaviour
from pytest_llmfault._audit.inference.kinds import join_names
from pytest_llmfault._audit.inference.limits import LONGEST, find_limit, round_off
from pytest_llmfault._audit.inference.pins import Pin
from pytest_llmfault._audit.inference.prober import Prober
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.scenarios import Inject
from pytest_llmfault._model.targets import Target
from pytest_llmfault._specs.ranges import Range, Seconds
from pytest_llmfault._specs.retry import Retry
from pytest_llmfault._specs.spec import DOWN, LONGEST_WAIT

_MOST_ATTEMPTS = 200
_SEEDS = 8  # Random waits are also sampled, with this many seeds.
_BRIEF = 0.001  # This time is shorter than any real wait.

# Returns faults that take more time the larger the number is.
_Script = Callable[[int], list[Fault]]


def infer(prober: Prober, behaviours: Sequence[Behaviour]) -> list[Retry]:
    found = {
        each.target: None if each.is_endless else _RetryExperiment(prober, each).spec()
        for each in behaviours
    }
    if unlimited := [target for target, spec in found.items() if spec is None]:
        prober.notes.append(f"No limit was found to the attempts on {join_names(unlimited)}.")
    if len(distinct := set(found.values())) == 1:
        return list(filter(None, distinct))
    return [replace(spec, target=target) for target, spec in found.items() if spec]


class _RetryExperiment:
    def __init__(self, prober: Prober, behaviour: Behaviour) -> None:
        self._prober, self._behaviour = prober, behaviour
        # The experiment uses the fault that is retried most, and prefers one that takes no time.
        plain = (r for r in behaviour.reactions if r.fault.resend == "expected")
        self._most_retried = max(plain, key=lambda r: (r.attempts, r.fault == DOWN, -r.seconds))
        self._lasting = replace(self._most_retried.fault, times=_MOST_ATTEMPTS)
        # Whether the application retries around an SDK that retries too.
        self._is_stacked = 0 < self._most_retried.by_sdk < self._most_retried.attempts - 1

    def spec(self) -> Retry | None:
        """Returns None if the application retries without limit."""
        if self._most_retried.attempts <= 1:
            return Retry(1)
        # Short waits let the most attempts fit within a deadline.
        hurried = faults.rate_limit(retry_after=_BRIEF, times=_MOST_ATTEMPTS)
        quickest = [self._play(fault, pin="lowest") for fault in (self._lasting, hurried)]
        attempts = max(self._most_retried.attempts, *map(_attempts_in, quickest))
        if attempts >= _MOST_ATTEMPTS:
            return None
        longest = self._longest_retry_after()
        retries = max(len(self._own_retries(each)) for each in quickest)
        scripts = self._delaying_scripts(attempts, longest)
        deadline = next(filter(None, (self._deadline(retries, each) for each in scripts)), None)
        # The spec lets the application give up beyond either of these anyway.
        is_implied = longest >= LONGEST_WAIT or (deadline is not None and longest >= deadline[0])
        return Retry(
            attempts,
            waits=self._waits(),
            deadline=deadline,
            max_retry_after=None if is_implied else longest,
        )

    def _play(self, *script: Fault, seed: int = 0, pin: Pin | None = None) -> RetrySequence | None:
        """Returns the request to the model that was sent most often, with its retries."""
        behaviour = self._behaviour
        actions = *behaviour.endpoint.setup, Inject(script, behaviour.target), behaviour.profile.ask
        analysis = self._prober.play(*actions, seed=seed, pin=pin)
        sequences = analysis.sequences_on(Target.parse(behaviour.target))
        return max(sequences, key=_attempts_in, default=None)

    def _waits(self) -> list[Seconds]:
        """Returns the least and the most that each wait can be, if both could be brought about.

        Samples alone would give ranges that are too narrow, and a test that fails now and then.
        """
        lowest = self._waits_in(self._play(self._lasting, pin="lowest"))
        highest = self._waits_in(self._play(self._lasting, pin="highest"))
        if lowest == highest:
            return list(lowest) if any(lowest) else []
        # A wait need not rise or fall with the draws. The samples show that when it is confirmed.
        samples = [self._waits_in(self._play(self._lasting, seed=seed)) for seed in range(_SEEDS)]
        if highest == self._waits_in(self._play(self._lasting, pin="highest floats")):
            pairs = zip(lowest, highest, strict=False)
            return [
                one if one == other else (min(one, other), max(one, other)) for one, other in pairs
            ]
        if seen := [wait for waits in (lowest, highest, *samples) for wait in waits]:
            self._prober.notes.append(
                f"The policy states no waits on {self._behaviour.target}. Those seen lasted from "
                f"{seconds(min(seen))} to {seconds(max(seen))}, but their bounds can be found only "
                "if they come from random.random() or random.uniform()."
            )
        return []

    def _delaying_scripts(self, attempts: int, longest_retry_after: int) -> list[_Script]:
        """Ways to use up time, the most exact first. Not every application retries after each."""
        retries = attempts - 1

        def trickling(total: int) -> list[Fault]:
            return [faults.trickle(total / retries + _BRIEF, times=_MOST_ATTEMPTS)]

        def told_to_wait(most: int, total: int) -> list[Fault]:
            shares = (min((total + n) // retries, most) for n in range(retries))  # whole seconds
            told = (faults.rate_limit(retry_after=share or _BRIEF) for share in shares)
            return [*told, self._lasting]

        def hanging(times: int) -> list[Fault]:
            return [*[faults.hang()] * min(times, attempts), self._lasting]

        # A long Retry-After takes no time if the SDK gives up and the application ignores it.
        limits = dict.fromkeys([min(longest_retry_after, LONGEST_WAIT), longest_retry_after])
        return [trickling, *(partial(told_to_wait, most) for most in limits), hanging]

    def _deadline(self, retries: int, script: _Script) -> Range | None:
        """Delays the attempts by more and more, until the last retry is left out."""

        def delayed_by(amount: int) -> RetrySequence | None:
            return self._play(*script(amount))

        limit = find_limit(lambda amount: len(self._own_retries(delayed_by(amount))) < retries)
        whole, cut_short = map(delayed_by, limit) if limit else (None, None)
        if not whole or not cut_short or cut_short.last.ended is None:
            return None
        retry = self._own_retries(whole)[-1]
        went_on = (retry.failed.ended or retry.attempt.started) - whole.first.started
        # An application may count from the start of the call, which includes the models before.
        gave_up = cut_short.last.ended
        # Some libraries count the coming wait against the deadline, so it may be that much later.
        coming = max(retry.wait or 0, retry_after_of(cut_short.last) or 0)
        return math.floor(went_on), math.ceil(max(went_on, gave_up) + coming)

    def _longest_retry_after(self) -> int:
        """The longest Retry-After that gets a retry."""
        # If the application retries around the SDK, the SDK's own retries must be used up first.
        times = self._behaviour.endpoint.sdk_attempts if self._is_stacked else 1

        def gives_up(asked: int) -> bool:
            told = faults.rate_limit(retry_after=asked, times=times)
            return _attempts_in(self._play(told)) <= times

        limit = find_limit(gives_up)
        return limit[0] if limit else LONGEST

    def _own_retries(self, sequence: RetrySequence | None) -> list[Resend]:
        """Returns the retries of the outermost layer, which are those that `Retry` times."""
        resends = sequence.resends if sequence else []
        return [resend for resend in resends if not (self._is_stacked and resend.by_sdk)]

    def _waits_in(self, sequence: RetrySequence | None) -> list[float]:
        """Stops at the first wait that could not be timed, or in which another model was asked."""
        resends = self._own_retries(sequence)
        timed = itertools.takewhile(lambda each: each.direct and each.wait is not None, resends)
        return [round_off(resend.wait or 0) for resend in timed]


def _attempts_in(sequence: RetrySequence | None) -> int:
    return len(sequence.attempts) if sequence else 0
