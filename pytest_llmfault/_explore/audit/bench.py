"""Plays the audit's probes, and keeps every history as evidence."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pytest_llmfault._checks import Analysis
from pytest_llmfault._checks.analysis.steps import Leg
from pytest_llmfault._explore.audit import dice
from pytest_llmfault._explore.player import Run, finish
from pytest_llmfault._explore.session import Session, Trial
from pytest_llmfault._model.events import Attempt, Record
from pytest_llmfault._model.scenarios import Action, Scenario
from pytest_llmfault._model.targets import Target

# Told what the audit is doing, and how many scenarios it has played.
Progress = Callable[[str, int], None]


class Bench:
    def __init__(self, session: Session, progress: Progress) -> None:
        self.session = session
        self.stage = ""
        self.notes: list[str] = []  # what could not be told, or does not add up
        self._progress = progress
        self._loaded: list[Run] = []
        self._analyses: dict[int, Analysis] = {}

    def trial(self, scenario: Scenario) -> Trial | None:
        """None if one of its faults makes no sense for a request that it met."""
        self._progress(self.stage, len(self.session.trials) + len(self._loaded))
        return finish(self.session.attempt(scenario))

    def play(self, *actions: Action, seed: int = 0) -> Analysis:
        """For faults that apply to any request."""
        trial = self.trial(Scenario(actions, seed))
        assert trial is not None
        return self.analysis_of(trial.run)

    def play_loaded(self, end: dice.End, *actions: Action) -> Analysis:
        """With loaded dice. No seed would repeat that, so it yields no findings."""
        player = self.session.player
        make_app = player.make_app

        def make_loaded() -> Any:
            dice.load(end)
            return make_app()

        player.make_app = make_loaded
        try:
            self._loaded.append(finish(player.play(Scenario(self.session.opening + actions))))
        finally:
            player.make_app = make_app
        return self.analysis_of(self._loaded[-1])

    def analysis_of(self, run: Run) -> Analysis:
        return self._analyses.setdefault(id(run), Analysis(run.record))

    def runs(self) -> list[Run]:
        return [*(trial.run for trial in self.session.trials.values()), *self._loaded]

    def evidence(self) -> Iterator[Analysis]:
        return (self.analysis_of(run) for run in self.runs() if not run.runaway)

    def has_found(self, rule: str) -> bool:
        return rule in self.session.smallest


def attempts_on(target: str, attempts: Iterable[Attempt]) -> list[Attempt]:
    aim = Target.parse(target)
    return [attempt for attempt in attempts if aim.matches(attempt.request)]


def last_attempts(record: Record) -> list[Attempt]:
    """Those of the last call, finished or not. A session may put a healthy call before it."""
    return [attempt for attempt in record.attempts if attempt.call == record.attempts[-1].call]


def longest_leg(target: str, analysis: Analysis) -> Leg | None:
    """The request to `target` that was sent most often, with its retries."""
    aim = Target.parse(target)
    legs = (leg for leg in analysis.legs if aim.matches(leg.first.request))
    return max(legs, key=lambda leg: len(leg.attempts), default=None)
