"""Plays scenarios, judges them, and keeps the smallest that shows each bug."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from pytest_llmfault._explorer.budget import SearchBudget, SearchStopped
from pytest_llmfault._explorer.epilogues import has_trouble
from pytest_llmfault._explorer.executor import Executor, Job, Judge
from pytest_llmfault._explorer.leaks import LeakWatch
from pytest_llmfault._explorer.outcomes import evidence_in, reached_by
from pytest_llmfault._explorer.playing import Player
from pytest_llmfault._explorer.playing_along.branches import HealthyRuns
from pytest_llmfault._explorer.shrinking import shrink
from pytest_llmfault._explorer.trials import Trial, Trials, length_of
from pytest_llmfault._model.catalogue import is_selected
from pytest_llmfault._model.errors import HarnessError, Inapplicable
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.findings import Bug, Finding
from pytest_llmfault._model.observations import Observation
from pytest_llmfault._model.reply_rules import ReplyRules
from pytest_llmfault._model.scenarios import Action, Scenario, replies_in
from pytest_llmfault._provider.sites import Sources
from pytest_llmfault._simulation.sdk_errors import with_sdk_errors
from pytest_llmfault._specs import Policy, Verdict
from pytest_llmfault._subjects.subject import Play

__tracebackhide__ = True

# Randomness that does not come from `random` may need a few runs to show a bug again.
_REPLAYS = 10
# A scenario's epilogue depends on what earlier batches have shown, and never on its own batch. So
# it does not depend on how many workers play the batch.
_BATCH = 24

Observer = Callable[[Scenario, Trial], None]


@dataclass(frozen=True, kw_only=True)
class SearchMode:
    """What sets `verify`, the audit and the sweep apart, beside their subjects and scenarios."""

    name: str  # A baseline keeps the findings of each mode apart.
    most_bugs_per_rule: int | None = None  # to report
    draws_scenarios: bool = False  # Those without a clause were drawn by Hypothesis.
    spares_the_recorder: bool = False  # A scenario is recorded only if it shows something new.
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
        *,
        budget: SearchBudget | None = None,
        only: tuple[str, ...] = (),
    ) -> None:
        """`judge` stands in for the policy's own way to judge an observation.

        With `only`, just the scenarios that hold one of these kinds of fault can have findings.
        """
        self.executor, self.policy, self.mode = executor, policy, mode
        self.budget = budget or SearchBudget(executor.conditions)
        self.trials = Trials()
        self.player = Player(
            executor,
            self.budget,
            leaks,
            judge or self._judge_by_policy,
            policy.answer,
            records_all=executor.conditions.exhaustive or not mode.spares_the_recorder,
        )
        self.controls, self.reach = self.player.controls, self.player.reach
        self.prompts: Sequence[str] = ()  # those that an epilogue may use, once they are known
        self.healthy_runs = HealthyRuns()  # where made-up replies lead, once that is known
        self.ignored = (*policy.ignore, *executor.project.ignore)
        self.scenarios = self.requests = 0  # of all trials, whether or not they are kept
        self._leaks = leaks
        self._only = only
        self._observers: list[Observer] = []
        self._evidence: set[Hashable] = set()  # that the kept trials hold
        self._played: set[Scenario] = set()
        self._shrunk: set[Bug] = set()
        self._excused: dict[ReplyRules, list[Bug]] = {}  # by the made-up replies that cause them

    @contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        """Meanwhile the observer gets each scenario of `attempt_all`, with its trial."""
        self._observers.append(observer)
        try:
            yield
        finally:
            self._observers.remove(observer)

    def is_wanted(self, scenario: Scenario) -> bool:
        if not self._only or not has_trouble(scenario.actions):
            return True
        return any(is_selected(fault, self._only) for fault in scenario.faults)

    async def rehearse(self, *actions: Action) -> Record:
        """Plays the actions only to learn from them. The record is empty if that cannot be done.

        A cassette may have no reply for one of them, or the budget may not allow them.
        """
        scenario = Scenario(actions)
        if self.budget.has_stopped:
            raise SearchStopped
        if not self.budget.affords(scenario):
            self.budget.leave_unfinished("finding what the application can do")
            return Record()
        try:
            record = (await self.executor.observe(Play(scenario, recording="nothing"))).record
        except HarnessError:
            return Record()
        self.budget.spend(record)
        return record

    async def observe(self, scenario: Scenario) -> Observation:
        """Plays and judges the scenario, and returns it as it was before its epilogue.

        The epilogues of a dear program wait until its search can afford them.
        """
        job = self._job_for(scenario, epilogue=not self.budget.is_dear)
        return (await self._trial(scenario, job)).observation.body

    async def excuse(self, healthy: Scenario) -> None:
        """What this scenario's made-up replies cause in it is no finding where they are used."""
        with suppress(HarnessError):
            trial = await self.player.replay(healthy)
            self._excused[replies_in(healthy.actions)] = trial.bugs

    async def attempt(self, scenario: Scenario, *, epilogue: bool = True) -> Trial | None:
        """None if a fault of the scenario met a request that it makes no sense for.

        Raises `SearchStopped` if the budget does not allow the scenario.
        """
        try:
            return await self._trial(scenario, self._job_for(scenario, epilogue=epilogue))
        except Inapplicable:
            return None

    async def attempt_all(self, scenarios: Sequence[Scenario], *, epilogue: bool = True) -> None:
        """Plays what the budget allows, notes the rest, and keeps what a report may need."""
        waiting = dict.fromkeys(scenarios)
        with self.budget.until_stopped():
            while batch := self._next_batch(waiting):
                await self._attempt_batch(batch, waiting, epilogue)
        self.executor.expect(())
        for scenario in waiting:
            self.budget.leave_out(scenario.clause or "drawn scenarios")

    def _next_batch(self, waiting: Iterable[Scenario]) -> list[Scenario]:
        batch: list[Scenario] = []
        for scenario in waiting:
            if len(batch) < _BATCH and self.budget.affords(*batch, scenario):
                batch.append(scenario)
        return batch

    async def _attempt_batch(
        self, batch: list[Scenario], waiting: dict[Scenario, None], epilogue: bool
    ) -> None:
        jobs = {scenario: self._job_for(scenario, epilogue=epilogue) for scenario in batch}
        new = [job for each, job in jobs.items() if _planned(each, job) not in self._played]
        # A scenario is judged where it is played, so its control must be known before it starts.
        await self.controls.prepare(_planned(job.play.scenario, job) for job in new)
        self.executor.expect(new)
        had_run_away = self.player.has_run_away
        for scenario, job in jobs.items():
            if self.player.has_run_away != had_run_away or not self.budget.affords(scenario):
                return  # The rest will now be played in another form, if at all.
            if job in new or _planned(scenario, job) in self.trials:
                with suppress(Inapplicable):
                    trial = await self._trial(scenario, job, is_kept=False)
                    for observer in self._observers:
                        observer(scenario, trial)
            del waiting[scenario]

    def judged(self, observation: Observation) -> Trial:
        """Judges an observation, without counting it among the trials."""
        return self.player.judged(observation)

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
        if self.budget.is_complete and not self._only:
            known.note_search(mode.name)  # What it no longer finds can go from the baseline.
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

        self.player.without_known = without_known
        earlier, self.trials = self.trials, Trials()
        self.trials.update({scenario: without_known(each) for scenario, each in earlier.items()})
        for trial in list(self.trials.values()):  # Remembering one may play another.
            await self._remember(trial)
        rules_to_shrink = {bug.rule for bug in self.trials.examples}

    async def shrink_failures(self) -> None:
        if self.executor.subject.keeps_real_time:
            return  # Its scenarios are short already, and each try would take seconds.
        self.budget.allow_for_shrinking()
        with self.budget.until_stopped("shrinking what was found"):
            # Shrinking one failure may turn up another.
            while bug := next(
                (each for each in self.failing_examples() if each not in self._shrunk), None
            ):
                self._shrunk.add(bug)
                await self._shrink(bug)
            examples = self.trials.examples
            for bug in self.reported_bugs():
                if not self.budget.has_stopped:
                    examples[bug] = await self.player.confirmed(bug, examples[bug])

    async def recurs(self, bug: Bug) -> bool:
        """Whether the bug's example shows it again when replayed."""
        for _ in range(_REPLAYS):
            trial = await self.player.replay(self.trials.examples[bug].observation.scenario)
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
            if not self.budget.has_stopped and not self.budget.affords(scenario):
                return False
            trial = await self.attempt(scenario, epilogue=False)
            if trial is None or not trial.fails_with(bug):
                return False
            if trial.weight(bug)[0] > examples[bug].weight(bug)[0]:
                return False  # It shows a milder form of the bug.
            examples[bug] = trial
            return True

        await shrink(replace(examples[bug].observation.scenario, aim=None), adopt)

    def _job_for(self, scenario: Scenario, *, epilogue: bool = True) -> Job:
        can_wait = not self.executor.subject.keeps_real_time
        tries_recovery = epilogue and self.mode.tries_recovery and can_wait
        return self.player.job(scenario, self.prompts if tries_recovery else None)

    async def _trial(self, scenario: Scenario, job: Job, *, is_kept: bool = True) -> Trial:
        """Unless it `is_kept`, a trial is kept only if it holds something that no other does."""
        key = _planned(scenario, job)
        if (trial := self.trials.get(key)) is None:
            trial = self.trials[key] = await self._new_trial(scenario, job)
            if key not in self._played:
                self._played.add(key)
                self.scenarios += 1
                self.requests += len(trial.observation.record.all_attempts)
            await self._remember(trial)
            evidence = {*reached_by(trial), *evidence_in(trial)}
            is_an_example = any(trial is each for each in self.trials.examples.values())
            if not is_kept and not is_an_example and evidence <= self._evidence:
                del self.trials[key]
            self._evidence |= evidence
        return trial

    async def _new_trial(self, scenario: Scenario, job: Job) -> Trial:
        if self.budget.has_stopped:
            raise SearchStopped
        trial = await self.player.play(job)
        if trial.observation.skipped_epilogue and any(
            self._is_better_example(trial, bug) for bug in trial.bugs
        ):
            # An example must make the same calls as its control, which has made the epilogue's.
            trial = await self.player.play_in_full(job)
        if excused := self._excused.get(
            replies_in(scenario.actions, self.executor.conditions.replies)
        ):
            verdict = trial.verdict.without(lambda each: each.bug in excused, warnings=True)
            trial = replace(trial, verdict=verdict)
        if self._only:
            trial = replace(trial, verdict=self._narrowed(scenario, trial.verdict))
        return trial

    def _narrowed(self, scenario: Scenario, verdict: Verdict) -> Verdict:
        """A scenario may need other faults too, as to reach a fallback. They have no findings."""

        def is_of_others(finding: Finding) -> bool:
            met = [attempt.fault for attempt in finding.attempts if attempt.fault]
            return bool(met) and not any(is_selected(fault, self._only) for fault in met)

        return (
            verdict.without(is_of_others, warnings=True) if self.is_wanted(scenario) else Verdict()
        )

    async def _remember(self, trial: Trial) -> None:
        examples, body = self.trials.examples, trial.observation.before_epilogue
        shorter = None
        for bug in trial.bugs:
            if bug not in examples and not self.budget.is_interrupted:
                with self.budget.until_stopped("the check for leaked state"):
                    await self._leaks.check()
            if self._is_better_example(trial, bug):
                examples[bug] = trial
            if body and self._may_be_a_better_example(body, bug):
                shorter = shorter or self.judged(body)
                if bug in shorter.bugs and self._is_better_example(shorter, bug):
                    # The teardown now follows at once, and may end what the epilogue let go on.
                    with self.budget.until_stopped("shrinking what was found"):
                        await self.attempt(body.scenario, epilogue=False)

    def _may_be_a_better_example(self, observation: Observation, bug: Bug) -> bool:
        """Whether it is worth judging, since it is shorter than the bug's example."""
        example = self.trials.examples[bug].observation
        return bug not in self._shrunk and length_of(observation) < length_of(example)

    def _is_better_example(self, trial: Trial, bug: Bug) -> bool:
        example = self.trials.examples.get(bug)
        return not example or (bug not in self._shrunk and trial.weight(bug) < example.weight(bug))

    def _judge_by_policy(self, observation: Observation) -> Verdict:
        if observation.unjudgeable:
            return Verdict()
        policy = self.policy.for_scenario(observation.scenario.actions).ignoring(self.ignored)
        sources = Sources(self.executor.project.root)
        return policy.judge(with_sdk_errors(observation.record, policy.specs, sources))


def _planned(scenario: Scenario, job: Job) -> Scenario:
    return scenario.followed_by(job.play.epilogue)
