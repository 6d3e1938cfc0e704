"""Plays scenarios, judges them, and keeps the smallest that shows each bug."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._explorer.controls import Controls
from pytest_llmfault._explorer.epilogues import LONG_PAUSE, epilogue_for, with_long_pause
from pytest_llmfault._explorer.executor import Executor, Job, Judge
from pytest_llmfault._explorer.leaks import LeakWatch
from pytest_llmfault._explorer.reach import ReachTally
from pytest_llmfault._explorer.shrinking import shrink
from pytest_llmfault._explorer.trials import Trial, Trials
from pytest_llmfault._model.errors import HarnessError, Inapplicable
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.findings import Bug, Finding
from pytest_llmfault._model.observations import Observation
from pytest_llmfault._model.scenarios import Action, Inject, Outage, Scenario
from pytest_llmfault._provider.sites import Sources
from pytest_llmfault._simulation.sdk_errors import with_sdk_errors
from pytest_llmfault._specs import Policy, Verdict
from pytest_llmfault._specs.defaults import recovery
from pytest_llmfault._specs.spec import PAUSE
from pytest_llmfault._subjects.subject import Play

__tracebackhide__ = True

# Randomness that does not come from `random` may need a few runs to show a bug again.
_REPLAYS = 10
_CONTROL_SEEDS = 6
_BOUND = 30  # failures in an outage, once a loop has been shown to be endless


@dataclass(frozen=True, kw_only=True)
class SearchMode:
    """What sets `verify`, the audit and the sweep apart, beside their subjects and scenarios."""

    name: str  # A baseline keeps the findings of each mode apart.
    most_bugs_per_rule: int | None = None  # to report
    draws_scenarios: bool = False  # Those without a clause were drawn by Hypothesis.
    tries_recovery: bool = True  # An epilogue follows each scenario.
    shrinks_to_other_faults: bool = True  # A milder kind of fault may replace the one found.
    # A warning gets a reproduction and a place in the baseline, as an error does.
    reports_warnings_in_full: bool = False


class Explorer:
    def __init__(
        self,
        executor: Executor,
        policy: Policy,
        mode: SearchMode,
        leaks: LeakWatch,
        judge: Judge | None = None,
    ) -> None:
        """`judge` stands in for the policy's own way to judge an observation."""
        self.executor, self.policy, self.mode = executor, policy, mode
        self.trials = Trials()
        self.controls = Controls(executor)
        self.reach = ReachTally(executor.project.root)
        self.prompts: Sequence[str] = ()  # those that an epilogue may use, once they are known
        self.ignored = (*policy.ignore, *executor.project.ignore)
        self.lacks_epilogue = False  # a cassette or a mock had no replies for one
        self._leaks = leaks
        self._judge = judge or self._judge_by_policy
        self._has_run_away = False
        self._shrunk: set[Bug] = set()
        # For each bug, a trial that shows it although no poller missed a round.
        self._confirmed: dict[Bug, Trial] = {}
        self._without_known: Callable[[Trial], Trial] = lambda trial: trial

    async def observe(self, scenario: Scenario) -> Observation:
        """Plays and judges the scenario, and returns it as it was before its epilogue."""
        return (await self._trial(scenario, self._epilogue_for(scenario))).observation.body

    async def attempt(self, scenario: Scenario, *, epilogue: bool = True) -> Trial | None:
        """None if a fault of the scenario met a request that it makes no sense for."""
        try:
            return await self._trial(scenario, self._epilogue_for(scenario) if epilogue else ())
        except Inapplicable:
            return None

    async def attempt_all(self, scenarios: Sequence[Scenario]) -> None:
        # A scenario is judged where it is played, so its control must be known before it starts.
        await self.controls.prepare(s.followed_by(self._epilogue_for(s)) for s in scenarios)
        self._expect(scenarios)
        for index, scenario in enumerate(scenarios):
            had_run_away = self._has_run_away
            await self.attempt(scenario)
            if self._has_run_away != had_run_away:  # The rest will now be played in another form.
                self._expect(scenarios[index + 1 :])
        self._expect(())

    def judged(self, observation: Observation) -> Trial:
        """Judges an observation, without counting it among the trials."""
        return self._without_known(Trial(observation, self._judge(observation)))

    def reported_bugs(self) -> list[Bug]:
        """The bugs to show. Under a limit, a rule's further bugs are left out if of low impact."""
        examples, failing = self.trials.examples, self.trials.failing_rules()
        most = self.mode.most_bugs_per_rule
        reported: list[Bug] = []
        for rule, (first, *others) in self.trials.bugs_by_rule().items():
            if examples[first].fails_with(first) and rule not in failing:
                continue  # It is only a symptom of another rule's bug.
            if most is not None:
                serious = [
                    each for each in others if examples[each].finding_of(each).impact != "low"
                ]
                others = serious[: most - 1]
            reported += (first, *others)
        return reported

    def failing_examples(self) -> dict[Bug, Trial]:
        """The example of each reported bug that fails the test."""
        examples = {bug: self.trials.examples[bug] for bug in self.reported_bugs()}
        return {bug: trial for bug, trial in examples.items() if trial.fails_with(bug)}

    def is_known(self, trial: Trial, finding: Finding) -> bool:
        """Whether the baseline accepts the finding."""
        known = self.executor.project.known
        return known is not None and known.accepts(
            self.mode.name, trial.observation.record, finding
        )

    def has_new_failures(self) -> bool:
        return any(
            not self.is_known(trial, finding)
            for trial in self.trials.values()
            for finding in trial.verdict.failures
        )

    async def drop_known(self) -> None:
        """Forgets what the baseline accepts, which brings out any other bug of the same rule."""
        if not (known := self.executor.project.known):
            return
        mode = self.mode
        known.note_search(mode.name)
        rules_to_shrink: set[str] | None = None

        def without_known(trial: Trial) -> Trial:
            # The faults of a drawn scenario, or of one made to shrink another bug, are chance.
            is_drawn = mode.draws_scenarios and not trial.observation.scenario.clause

            def accepts(finding: Finding) -> bool:
                is_by_the_way = rules_to_shrink is not None and finding.rule not in rules_to_shrink
                record, any_fault = trial.observation.record, is_drawn or is_by_the_way
                return known.accepts(mode.name, record, finding, any_fault=any_fault)

            verdict = trial.verdict.without(accepts, warnings=mode.reports_warnings_in_full)
            return replace(trial, verdict=verdict)

        self._without_known = without_known
        earlier, self.trials = self.trials, Trials()
        self.trials.update({scenario: without_known(each) for scenario, each in earlier.items()})
        for trial in list(self.trials.values()):  # Remembering one may play another.
            await self._remember(trial)
        rules_to_shrink = {bug.rule for bug in self.trials.examples}

    async def shrink_failures(self) -> None:
        # Shrinking one failure may turn up another.
        while bug := next(
            (each for each in self.failing_examples() if each not in self._shrunk), None
        ):
            self._shrunk.add(bug)
            await self._shrink(bug)
        for bug in self.reported_bugs():
            await self._confirm_example(bug)

    async def _confirm_example(self, bug: Bug) -> None:
        """A reproduction plays every round of a poller, so other faults must be confirmed anew."""
        example, confirmed = self.trials.examples[bug], self._confirmed.get(bug)
        if confirmed and example.observation.skipped_rounds and example.faults != confirmed.faults:
            trial = await self._play(example.observation.scenario, every_round=True)
            self.trials.examples[bug] = trial if bug in trial.bugs else confirmed

    async def recurs(self, bug: Bug) -> bool:
        """Whether the bug's example shows it again when replayed."""
        for _ in range(_REPLAYS):
            trial = await self._play(self.trials.examples[bug].observation.scenario)
            await self._leaks.check()
            if bug in trial.bugs:
                return True
        return False

    async def _shrink(self, bug: Bug) -> None:
        examples = self.trials.examples
        kinds = {fault.kind for fault in examples[bug].observation.scenario.faults}

        async def adopt(scenario: Scenario) -> bool:
            has_other_faults = any(fault.kind not in kinds for fault in scenario.faults)
            if has_other_faults and not self.mode.shrinks_to_other_faults:
                return False
            trial = await self.attempt(scenario, epilogue=False)
            if trial is None or not trial.fails_with(bug):
                return False
            if trial.weight(bug)[0] > examples[bug].weight(bug)[0]:
                return False  # It shows a milder form of the bug.
            examples[bug] = trial
            return True

        await shrink(examples[bug].observation.scenario, adopt)

    def _epilogue_for(self, scenario: Scenario) -> tuple[Action, ...]:
        return epilogue_for(scenario.actions, self.prompts) if self.mode.tries_recovery else ()

    def _expect(self, scenarios: Sequence[Scenario]) -> None:
        """Lets the executor's workers begin with the scenarios that will be attempted next."""
        jobs = []
        for scenario in scenarios:
            epilogue = self._epilogue_for(scenario)
            if scenario.followed_by(epilogue) not in self.trials:
                jobs.append(self._job(self._as_played(scenario), epilogue))
        self.executor.expect(jobs)

    def _as_played(self, scenario: Scenario) -> Scenario:
        return _bounded(scenario) if self._has_run_away else scenario

    def _job(
        self, scenario: Scenario, epilogue: tuple[Action, ...], every_round: bool = False
    ) -> Job:
        play = Play(scenario, epilogue, records_lines=True, every_round=every_round)
        return Job(play, self._judge_beside_control)

    async def _trial(self, scenario: Scenario, epilogue: tuple[Action, ...]) -> Trial:
        key = scenario.followed_by(epilogue)
        if key not in self.trials:
            trial = await self._play_to_recovery(self._as_played(scenario), epilogue)
            halt = trial.observation.record.halt
            self._has_run_away |= halt is not None and halt.reason == "runaway"
            self.trials[key] = trial
            await self._remember(trial)
        return self.trials[key]

    async def _remember(self, trial: Trial) -> None:
        examples, body = self.trials.examples, trial.observation.before_epilogue
        shorter = self.judged(body) if body and trial.bugs else None
        for bug in trial.bugs:
            if bug not in examples:
                await self._leaks.check()
            if bug not in examples or self._is_better_example(trial, bug):
                examples[bug] = trial
            if shorter and bug in shorter.bugs and self._is_better_example(shorter, bug):
                # The teardown now follows at once, and may end what the epilogue let go on.
                await self.attempt(shorter.observation.scenario, epilogue=False)

    def _is_better_example(self, trial: Trial, bug: Bug) -> bool:
        return bug not in self._shrunk and trial.weight(bug) < self.trials.examples[bug].weight(bug)

    async def _play(
        self, scenario: Scenario, epilogue: tuple[Action, ...] = (), every_round: bool = False
    ) -> Trial:
        control = await self.controls.of(scenario.actions + epilogue)
        await self._leaks.before_scenario()
        try:
            observation, verdict = await self.executor.run(
                self._job(scenario, epilogue, every_round)
            )
        except HarnessError as error:
            if not epilogue or isinstance(error, Inapplicable):
                raise
            trial = await self._play(scenario)  # This raises if the epilogue was not the cause.
            self.lacks_epilogue = True
            return trial
        self._leaks.after_scenario(observation)
        self.reach.add(observation.record)
        trial = self._without_known(Trial(observation.compared_with(control), verdict))
        if new_bugs := [bug for bug in trial.bugs if bug not in self._confirmed]:
            if observation.skipped_rounds:  # A worker that counts its rounds may only be behind.
                return await self._play(scenario, epilogue, every_round=True)
            self._confirmed.update(dict.fromkeys(new_bugs, trial))
        return trial

    async def _play_to_recovery(self, scenario: Scenario, epilogue: tuple[Action, ...]) -> Trial:
        """A short pause comes first, because hours of a worker's polling are slow to simulate."""
        trial = await self._play(scenario, epilogue)
        seen = trial.observation
        if PAUSE in seen.played and not self._has_recovered(seen.record, PAUSE.seconds):
            longer = replace(scenario, actions=with_long_pause(scenario.actions))
            trial = await self._play(longer, with_long_pause(epilogue))
            seen = trial.observation
        if LONG_PAUSE in seen.played and not self._has_recovered(seen.record, LONG_PAUSE.seconds):
            # An application that picks its models by chance differs from most of its controls.
            for seed in range(1, _CONTROL_SEEDS):
                other = seen.compared_with(await self.controls.of(seen.scenario.actions, seed))
                if self._has_recovered(other.record, LONG_PAUSE.seconds):
                    return self.judged(other)
        return trial

    def _has_recovered(self, record: Record, pause: float) -> bool:
        return not any(recovery.check(Analysis(record, self.policy.answer), pause))

    def _judge_beside_control(self, observation: Observation) -> Verdict:
        """The executor calls this in the process that has just played the scenario."""
        control = self.controls.played(observation.scenario.actions)
        return self._judge(observation.compared_with(control))

    def _judge_by_policy(self, observation: Observation) -> Verdict:
        if observation.unjudgeable:
            return Verdict()
        policy = self.policy.for_scenario(observation.scenario.actions).ignoring(self.ignored)
        sources = Sources(self.executor.project.root)
        return policy.judge(with_sdk_errors(observation.record, policy.specs, sources))


def _bounded(scenario: Scenario) -> Scenario:
    """Ends each outage after a while. It takes hundreds of requests to prove a loop endless."""
    actions = []
    for action in scenario.actions:
        if isinstance(action, Outage):
            action = Inject((replace(action.fault, times=_BOUND),), action.target)
        elif isinstance(action, Inject):
            script = (replace(fault, times=fault.times or _BOUND) for fault in action.faults)
            action = replace(action, faults=tuple(script))
        actions.append(action)
    return replace(scenario, actions=tuple(actions))
