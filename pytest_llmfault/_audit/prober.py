"""Plays the audit's probes, and keeps every history as evidence."""

import random
from collections.abc import Iterable, Iterator
from typing import Literal

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.steps import RetrySequence
from pytest_llmfault._audit.progress import Progress
from pytest_llmfault._clock import real_monotonic
from pytest_llmfault._explorer.explorer import Explorer
from pytest_llmfault._explorer.trials import Trial
from pytest_llmfault._model.events import Attempt, Record
from pytest_llmfault._model.observations import Observation
from pytest_llmfault._model.scenarios import Action, Scenario
from pytest_llmfault._model.targets import Target
from pytest_llmfault._subjects.program import finish
from pytest_llmfault._subjects.subject import Play

RandomEnd = Literal["lowest", "highest"]

# The Mersenne Twister tempers these words into 1 and into 2**32 - 1. A state of zeros would never
# change, and would hang a draw that rejects and tries again.
_WORDS: dict[RandomEnd, int] = {"lowest": 0x102244C9, "highest": 0x12DD9BB3}
_STATE_SIZE = 624


def pin_random(end: RandomEnd) -> None:
    """Makes the next 312 draws from `random` as low or as high as can be.

    Setting the state reaches `from random import random` too, which a patch would miss.
    """
    version, _, _ = random.getstate()
    random.setstate((version, (*[_WORDS[end]] * _STATE_SIZE, 0), None))


class Prober:
    def __init__(self, explorer: Explorer, progress: Progress) -> None:
        self.explorer = explorer
        self.notes: list[str] = []  # These say what could not be inferred, or does not add up.
        self.progress = progress
        self._pinned: dict[tuple[RandomEnd, tuple[Action, ...]], Observation] = {}
        self._analyses: dict[int, Analysis] = {}
        self._began = real_monotonic()

    def trial(self, scenario: Scenario, *, epilogue: bool = True) -> Trial | None:
        """Returns None if one of the scenario's faults cannot apply to the request that it met."""
        self._step()
        trial = finish(self.explorer.attempt(scenario, epilogue=epilogue))
        if trial:
            findings = trial.verdict.findings
            self.progress.announce(f for f in findings if not self.explorer.is_known(trial, f))
        return trial

    def _step(self) -> None:
        self.progress.step(len(self.explorer.trials) + len(self._pinned))
        self.progress.explain_if_slow(self._why_slow)

    def _why_slow(self) -> str:
        executor, observations = self.explorer.executor, self.observations()
        began = real_monotonic()
        finish(executor.observe(Play(Scenario(()))))
        building = real_monotonic() - began
        per_scenario = (began - self._began) / max(len(observations), 1)
        if building > per_scenario / 3:
            what = "forking and building" if executor.is_isolated else "building"
            return f"{what} the application takes {building:.2f} s, and each scenario does that"
        sent = sum(len(observation.record.all_attempts) for observation in observations)
        return (
            f"a scenario takes {per_scenario:.2f} s, in which the application and its libraries "
            f"make {sent / max(len(observations), 1):.0f} requests on average, retries included"
        )

    def play(self, *actions: Action, seed: int = 0) -> Analysis:
        """Plays a scenario with no epilogue, to measure. Its faults must apply to any request."""
        trial = self.trial(Scenario(actions, seed), epilogue=False)
        assert trial is not None
        return self.analysis_of(trial.observation.body)

    def play_pinned(self, end: RandomEnd, *actions: Action) -> Analysis:
        """Plays with `random` pinned to one end. No seed repeats that, so it yields no findings."""
        if (end, actions) not in self._pinned:
            self._step()
            play = Play(Scenario(actions), prepare=lambda: pin_random(end))
            observation = finish(self.explorer.executor.observe(play))
            control = finish(self.explorer.controls.of(actions))
            self._pinned[end, actions] = observation.compared_with(control)
        return self.analysis_of(self._pinned[end, actions])

    def analysis_of(self, observation: Observation) -> Analysis:
        if id(observation) not in self._analyses:
            self._analyses[id(observation)] = Analysis(
                observation.record, self.explorer.policy.answer
            )
        return self._analyses[id(observation)]

    def observations(self) -> list[Observation]:
        return [
            *(trial.observation for trial in self.explorer.trials.values()),
            *self._pinned.values(),
        ]

    def evidence(self) -> Iterator[Analysis]:
        return (self.analysis_of(each) for each in self.observations() if not each.record.halt)


def attempts_on(target: str, attempts: Iterable[Attempt]) -> list[Attempt]:
    aim = Target.parse(target)
    return [attempt for attempt in attempts if aim.matches(attempt.request)]


def last_attempts(record: Record) -> list[Attempt]:
    """Returns the last call's attempts, whether or not it has ended."""
    return [attempt for attempt in record.attempts if attempt.call == record.attempts[-1].call]


def longest_sequence(target: str, analysis: Analysis) -> RetrySequence | None:
    """Returns the request to `target` that was sent most often, with its retries."""
    sequences = analysis.sequences_on(Target.parse(target))
    return max(sequences, key=lambda sequence: len(sequence.attempts), default=None)
