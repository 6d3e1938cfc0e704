"""Plays the probes from which a policy is inferred, and keeps every history as evidence."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._audit.inference.pins import Pin, pin_random
from pytest_llmfault._audit.progress import Progress
from pytest_llmfault._explorer.budget import SearchStopped
from pytest_llmfault._explorer.explorer import Explorer
from pytest_llmfault._explorer.leaks import LeakWatch
from pytest_llmfault._explorer.outcomes import handling_of
from pytest_llmfault._explorer.trials import Trial
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.profiles import AppProfile, Handling
from pytest_llmfault._model.scenarios import Action, Aim, Scenario
from pytest_llmfault._specs import Spec
from pytest_llmfault._subjects.program import finish
from pytest_llmfault._subjects.subject import Play


class Prober:
    """Has an explorer of its own, so that no probe changes the audit's findings or its reach."""

    def __init__(self, audits: Explorer, leaks: LeakWatch, progress: Progress) -> None:
        self.progress = progress
        self.notes: list[str] = []  # These say what could not be inferred, or does not add up.
        self._audits = audits
        self._own = Explorer(
            audits.executor, audits.policy, audits.mode, leaks, budget=audits.budget
        )
        self._handlings: dict[Aim, Handling] = {}
        self._pinned: dict[tuple[Scenario, Pin], Record] = {}
        self._evidence: dict[int, Analysis] = {}  # by the id of the record, which it keeps alive

    @property
    def scenarios(self) -> int:
        return self._own.scenarios + len(self._pinned)

    @property
    def requests(self) -> int:
        return self._own.requests + sum(len(each.all_attempts) for each in self._pinned.values())

    def note(self, scenario: Scenario, trial: Trial) -> None:
        """Learns from a scenario of the audit's search, which the printed test will play too."""
        self._keep(trial.observation.record)
        if scenario.aim:
            self._handlings[scenario.aim] = handling_of(scenario.aim, trial)

    def play(self, *actions: Action, seed: int = 0, pin: Pin | None = None) -> Analysis:
        """Plays the actions with no epilogue. Their faults must apply to any request."""
        scenario = Scenario(actions, seed)
        record = self._play_pinned(scenario, pin) if pin else self._attempt(scenario)
        assert record is not None
        return self._keep(record)

    def play_scenarios_of(self, spec: Spec, profile: AppProfile) -> None:
        """As in `verify`, one fault stands for each class, and the seeds differ."""
        informed = replace(profile, handlings=self._handlings)
        for seed, scenario in enumerate(spec.scenarios(informed)):
            if (record := self._attempt(replace(scenario, seed=seed))) is not None:
                self._keep(record)

    def evidence(self) -> list[Analysis]:
        return [analysis for analysis in self._evidence.values() if not analysis.record.halt]

    def broken_rules(self) -> set[str]:
        """The default rules that the application has been seen to break."""
        return {*self._audits.trials.bugs_by_rule(), *self._own.trials.bugs_by_rule()}

    def failures_under(self, specs: tuple[Spec, ...]) -> Iterator[str]:
        """The rules with which the application's bugs will fail a test of these specs."""
        policy = replace(self._own.policy, specs=specs).ignoring(self._own.ignored)
        for explorer in (self._audits, self._own):
            for trial in explorer.failing_examples().values():
                yield from (each.rule for each in policy.judge(trial.observation.record).failures)

    def _attempt(self, scenario: Scenario) -> Record | None:
        self._step()
        trial = finish(self._own.attempt(scenario, epilogue=False))
        return trial.observation.record if trial else None

    def _play_pinned(self, scenario: Scenario, pin: Pin) -> Record:
        """No seed stands for a pin, so the explorer cannot play this itself."""
        if (scenario, pin) not in self._pinned:
            self._step()
            if self._own.budget.has_stopped:
                raise SearchStopped
            play = Play(scenario, prepare=partial(pin_random, pin))
            observation = finish(self._own.executor.observe(play))
            control = finish(self._own.controls.of(scenario.actions))
            self._pinned[scenario, pin] = observation.compared_with(control).record
        return self._pinned[scenario, pin]

    def _step(self) -> None:
        self.progress.step(self._audits.scenarios + self.scenarios)

    def _keep(self, record: Record) -> Analysis:
        if id(record) not in self._evidence:
            self._evidence[id(record)] = Analysis(record, self._own.policy.answer)
        return self._evidence[id(record)]
