"""Turns one scenario into a trial: with its control, its epilogue, and any replay that it needs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._explorer.budget import SearchBudget, calls_in
from pytest_llmfault._explorer.controls import Controls
from pytest_llmfault._explorer.epilogues import LONG_PAUSE, epilogue_for, with_long_pause
from pytest_llmfault._explorer.executor import Executor, Job, Judge
from pytest_llmfault._explorer.leaks import LeakWatch
from pytest_llmfault._explorer.outcomes import may_have_left_state, state_after
from pytest_llmfault._explorer.reach import ReachTally
from pytest_llmfault._explorer.recording import RecordedRuns, recording_for
from pytest_llmfault._explorer.trials import Trial
from pytest_llmfault._model.errors import HarnessError, Inapplicable
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.findings import Bug
from pytest_llmfault._model.observations import Observation
from pytest_llmfault._model.scenarios import Action, Inject, Outage, Scenario
from pytest_llmfault._model.snapshots import Reader
from pytest_llmfault._specs import Verdict
from pytest_llmfault._specs.defaults import recovery
from pytest_llmfault._specs.spec import PAUSE
from pytest_llmfault._subjects.subject import Play

__tracebackhide__ = True

_CONTROL_SEEDS = 6
_BOUND = 30  # failures in an outage, once a loop has been shown to be endless


class Player:
    def __init__(
        self,
        executor: Executor,
        budget: SearchBudget,
        leaks: LeakWatch,
        judge: Judge,
        answer: Reader | None,
        *,
        records_all: bool,
    ) -> None:
        self._executor, self._budget, self._leaks = executor, budget, leaks
        self._judge, self._answer = judge, answer
        self.controls = Controls(executor, budget)
        self.reach = ReachTally(executor.project.root)
        self._records_all = records_all
        self._recorded = RecordedRuns(self.reach)
        self.lacks_epilogue = False  # a cassette or a mock had no replies for one
        self.has_run_away = False
        # Once a baseline is applied, this takes out of each trial what it accepts.
        self.without_known: Callable[[Trial], Trial] = lambda trial: trial
        self._states_tried: set[int] = set()  # An epilogue has followed each of these.
        # For each bug, a trial that shows it although no poller missed a round.
        self._confirmed: dict[Bug, Trial] = {}

    def job(self, scenario: Scenario, epilogue_prompts: Sequence[str] | None = None) -> Job:
        """With prompts, an epilogue follows, unless one has followed the same state before."""
        play = Play(
            _bounded(scenario) if self.has_run_away else scenario,
            recording="lines" if self._records_all else recording_for(scenario),
        )
        if epilogue_prompts is None:
            return self._job(play)
        epilogue = epilogue_for(scenario.actions, epilogue_prompts)
        calls = calls_in(scenario.followed_by(epilogue))
        if epilogue and self._budget.most_calls(calls) < calls:
            self._budget.leave_unfinished("the calls that show whether the application recovers")
            return self._job(play)
        is_cheap = not self._executor.subject.calls_are_processes
        if (scenario.aim and is_cheap) or self._executor.conditions.exhaustive:
            return self._job(play._replace(epilogue=epilogue))
        is_new = partial(_is_new_state, frozenset(self._states_tried))  # A worker gets it pickled.
        return self._job(play._replace(epilogue=epilogue, needs_epilogue=is_new))

    async def play(self, job: Job) -> Trial:
        trial = await self._play_to_recovery(job)
        seen, body = trial.observation, trial.observation.before_epilogue
        halt = seen.record.halt
        self.has_run_away |= halt is not None and halt.reason == "runaway"
        if body and not seen.skipped_epilogue:
            self._states_tried.add(state_after(body.record))
        return trial

    async def play_in_full(self, job: Job) -> Trial:
        """Plays the job's epilogue too, whatever has gone before."""
        return await self.play(self._job(job.play._replace(needs_epilogue=None)))

    async def replay(self, scenario: Scenario) -> Trial:
        """Plays the scenario exactly as a reproduction would."""
        return await self._play(self._job(Play(scenario)))

    async def confirmed(self, bug: Bug, example: Trial) -> Trial:
        """A reproduction plays every round of a poller, so other faults must be confirmed anew."""
        earlier = self._confirmed.get(bug)
        if not earlier or not example.observation.skipped_rounds:
            return example
        if example.faults == earlier.faults:
            return example
        trial = await self._play(self._job(Play(example.observation.scenario, every_round=True)))
        return trial if bug in trial.bugs else earlier

    def judged(self, observation: Observation) -> Trial:
        return self.without_known(Trial(observation, self._judge(observation)))

    def _job(self, play: Play) -> Job:
        def judge(observation: Observation) -> Verdict:
            """The executor calls this in the process that has just played the scenario."""
            control = self.controls.played(play.scenario.actions + play.epilogue)
            return self._judge(observation.compared_with(control))

        return Job(play, judge)

    async def _play(self, job: Job) -> Trial:
        play, trial = job.play, await self._play_once(job)
        if play.recording != "nothing":
            self._recorded.add(trial)
        elif self._recorded.explain(trial):
            trial = self._recorded.placed(trial)
        else:
            trial = await self._play_recorded(play, trial)
        trial = self.without_known(trial)
        if new_bugs := [bug for bug in trial.bugs if bug not in self._confirmed]:
            if trial.observation.skipped_rounds:  # A worker that counts its rounds may be behind.
                return await self._play(self._job(play._replace(every_round=True)))
            self._confirmed.update(dict.fromkeys(new_bugs, trial))
        return trial

    async def _play_recorded(self, play: Play, unrecorded: Trial) -> Trial:
        """A handler may excuse a finding, but a run that goes another way by chance does not."""
        seen = unrecorded.observation
        again = play._replace(recording="lines", needs_epilogue=None)
        trial = await self._play_once(self._job(again))
        if _traffic(trial.observation.body.record) != _traffic(seen.body.record):
            trial = max(trial, unrecorded, key=lambda each: len(each.bugs))
        self._recorded.add(trial)
        return trial

    async def _play_once(self, job: Job) -> Trial:
        play = job.play
        control = await self.controls.of(play.scenario.actions + play.epilogue)
        await self._leaks.before_scenario()
        try:
            observation, verdict = await self._executor.run(job)
        except HarnessError as error:
            if not play.epilogue or isinstance(error, Inapplicable):
                raise
            # This raises if the epilogue was not the cause.
            trial = await self._play_once(self._job(play._replace(epilogue=())))
            self.lacks_epilogue = True
            return trial
        self._budget.spend(observation.record)
        self._leaks.after_scenario(observation)
        self.reach.add(observation.record)
        return Trial(observation.compared_with(control), verdict)

    async def _play_to_recovery(self, job: Job) -> Trial:
        """A short pause comes first, because hours of a worker's polling are slow to simulate."""
        trial, play = await self._play(job), job.play
        seen = trial.observation
        if PAUSE in seen.played and not self._has_recovered(seen.record, PAUSE.seconds):
            longer = replace(play.scenario, actions=with_long_pause(play.scenario.actions))
            epilogue = with_long_pause(play.epilogue)
            trial = await self._play(self._job(Play(longer, epilogue, recording=play.recording)))
            seen = trial.observation
        if LONG_PAUSE in seen.played and not self._has_recovered(seen.record, LONG_PAUSE.seconds):
            # An application that picks its models by chance differs from most of its controls.
            for seed in range(1, _CONTROL_SEEDS):
                other = seen.compared_with(await self.controls.of(seen.scenario.actions, seed))
                if self._has_recovered(other.record, LONG_PAUSE.seconds):
                    return self.judged(other)
        return trial

    def _has_recovered(self, record: Record, pause: float) -> bool:
        return not any(recovery.check(Analysis(record, self._answer), pause))


def _is_new_state(known: frozenset[int], record: Record) -> bool:
    return may_have_left_state(record) and state_after(record) not in known


def _traffic(record: Record) -> list[tuple[str, str]]:
    return [(event.target, event.outcome) for event in record.events]


def _bounded(scenario: Scenario) -> Scenario:
    """Ends each outage after a while. It takes hundreds of requests to prove a loop endless."""
    actions: list[Action] = []
    for action in scenario.actions:
        if isinstance(action, Outage):
            action = Inject((replace(action.fault, times=_BOUND),), action.target)
        elif isinstance(action, Inject):
            script = (replace(fault, times=fault.times or _BOUND) for fault in action.faults)
            action = replace(action, faults=tuple(script))
        actions.append(action)
    return replace(scenario, actions=tuple(actions))
