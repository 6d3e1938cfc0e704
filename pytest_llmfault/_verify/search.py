"""Plays scenarios, judges them, and remembers the smallest that breaks each rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pytest_llmfault import _specs
from pytest_llmfault._analysis import Analysis
from pytest_llmfault._model.errors import HarnessError, Inapplicable
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.findings import Finding, worst_first
from pytest_llmfault._model.scenarios import Action, Inject, Outage, Scenario
from pytest_llmfault._simulation.sdk_errors import with_sdk_errors
from pytest_llmfault._specs.defaults import recovery
from pytest_llmfault._specs.rules import explanations
from pytest_llmfault._specs.spec import PAUSE
from pytest_llmfault._specs.verdict import Policy
from pytest_llmfault._verify.controls import LONG_PAUSE, Controls, epilogue_for, with_long_pause
from pytest_llmfault._verify.leaks import LeakWatch
from pytest_llmfault._verify.runner import Play, Run, Runner
from pytest_llmfault._verify.shrinking import Size, shrink, size

__tracebackhide__ = True

# Randomness that does not come from `random` may need a few runs to show a bug again.
_REPLAYS = 10
_CONTROL_SEEDS = 6
_BOUND = 30  # failures in an outage, once a loop has been shown to be endless


@dataclass(frozen=True)
class Trial:
    run: Run
    verdict: _specs.Verdict

    def breaking(self, rule: str) -> list[Finding]:
        """The worst comes first."""
        return sorted(
            (each for each in self.verdict.findings if each.rule == rule), key=worst_first
        )

    def weight(self, rule: str) -> tuple[list[tuple[bool, int]], int, int, Size]:
        """Sorts first the trial that best shows a rule: at its worst, and in few steps."""
        record, worst = self.run.record, [*map(worst_first, self.breaking(rule)[:1])]
        return worst, len(record.calls), len(record.attempts), size(self.run.scenario)


class Search:
    def __init__(self, runner: Runner, policy: Policy, leaks: LeakWatch) -> None:
        self.runner = runner
        self.policy = policy
        self.trials: dict[Scenario, Trial] = {}
        self.smallest: dict[str, Trial] = {}  # by rule
        self.controls = Controls(runner)
        self.prompts: Sequence[str] = ()  # those that an epilogue may use, once they are known
        self.ignored = (*policy.ignore, *runner.simulation.project.ignore)
        self.lacks_epilogue = False  # a cassette or a mock had no replies for one
        self._leaks = leaks
        self._has_run_away = False
        self._shrunk: set[str] = set()
        self._without_known: Callable[[Trial], Trial] = lambda trial: trial

    async def play(self, scenario: Scenario) -> Run:
        """Returns the run as it was before its epilogue."""
        return (await self._trial(scenario)).run.body

    async def attempt(self, scenario: Scenario, *, epilogue: bool = True) -> Trial | None:
        """None if a fault of the scenario met a request that it makes no sense for."""
        try:
            return await self._trial(scenario, epilogue=epilogue)
        except Inapplicable:
            return None

    async def attempt_all(self, scenarios: Sequence[Scenario]) -> None:
        self.expect(scenarios)
        for index, scenario in enumerate(scenarios):
            had_run_away = self._has_run_away
            await self.attempt(scenario)
            if self._has_run_away != had_run_away:  # The rest will now be played in another form.
                self.expect(scenarios[index + 1 :])
        self.expect(())

    def expect(self, scenarios: Sequence[Scenario]) -> None:
        """Lets the runner's workers begin with the scenarios that will be attempted next."""
        plays: list[Play] = []
        for scenario in scenarios:
            ending = epilogue_for(scenario.actions, self.prompts)
            if replace(scenario, actions=scenario.actions + ending) not in self.trials:
                plays.append((_bounded(scenario) if self._has_run_away else scenario, ending))
                plays += ((each, ()) for each in self.controls.lacking(scenario.actions + ending))
        self.runner.expect(plays)

    def fails(self, rule: str) -> bool:
        return any(finding.rule == rule for finding in self.smallest[rule].verdict.failures)

    def failures(self) -> list[str]:
        """The rules that fail the test, less those that only show another's bug."""
        failing = [rule for rule in self.smallest if self.fails(rule)]
        return [rule for rule in failing if not self.causes_of(rule)] or failing

    def is_known(self, trial: Trial, breach: Finding) -> bool:
        """Whether the baseline accepts what `verify` found."""
        known = self.runner.simulation.project.known
        return known is not None and known.accepts("verify", trial.run.record, breach)

    def has_new_failures(self) -> bool:
        return any(
            not self.is_known(trial, breach)
            for trial in self.trials.values()
            for breach in trial.verdict.failures
        )

    def causes_of(self, rule: str) -> set[str]:
        """The failing rules that explain this one, if each of its cases has such a cause."""
        failing = {other for other in self.smallest if self.fails(other)}
        breaches = (breach for trial in self.trials.values() for breach in trial.breaking(rule))
        causes = [explanations(breach, "search", failing) for breach in breaches]
        return set().union(*causes) if all(causes) else set()

    async def drop_known(self, finder: str) -> None:
        """Forgets what the baseline accepts, which brings out any other case of the same rule."""
        if not (known := self.runner.simulation.project.known):
            return
        known.note_search(finder)
        is_audit, shrunk = finder == "audit", None

        def without_known(trial: Trial) -> Trial:
            # The faults of a drawn scenario, or of one made to shrink another bug, are chance.
            is_drawn = not (is_audit or trial.run.scenario.clause)

            def accepts(breach: Finding) -> bool:
                any_fault = is_drawn or (shrunk is not None and breach.rule not in shrunk)
                return known.accepts(finder, trial.run.record, breach, any_fault=any_fault)

            return replace(trial, verdict=trial.verdict.without(accepts, warnings=is_audit))

        self._without_known = without_known
        self.trials = {key: without_known(trial) for key, trial in self.trials.items()}
        self.smallest = {}
        for trial in list(self.trials.values()):  # Remembering one may play another.
            await self._remember(trial)
        shrunk = set(self.smallest)

    async def shrink_failures(self) -> None:
        # Shrinking one failure may turn up another.
        while rule := next((rule for rule in self.failures() if rule not in self._shrunk), None):
            self._shrunk.add(rule)
            await self._shrink(rule)

    async def recurs(self, rule: str) -> bool:
        for _ in range(_REPLAYS):
            trial = self._judge(await self._run(self.smallest[rule].run.scenario))
            await self._leaks.check()
            if trial.breaking(rule):
                return True
        return False

    async def _shrink(self, rule: str) -> None:
        async def adopt(scenario: Scenario) -> bool:
            trial = await self.attempt(scenario, epilogue=False)
            if trial is None or all(finding.rule != rule for finding in trial.verdict.failures):
                return False
            if trial.weight(rule)[0] > self.smallest[rule].weight(rule)[0]:
                return False
            self.smallest[rule] = trial
            return True

        await shrink(self.smallest[rule].run.scenario, adopt)

    def shows(self, rule: str, run: Run) -> bool:
        return bool(self._judge(run).breaking(rule))

    def needs_control(self, trial: Trial) -> bool:
        """Whether `check` would come to another verdict from the scenario's history alone."""
        alone = self._judge(replace(trial.run, record=replace(trial.run.record, control=None)))
        rules = ({(f.rule, f.level) for f in each.verdict.findings} for each in (alone, trial))
        return next(rules) != next(rules)

    async def _trial(self, scenario: Scenario, *, epilogue: bool = True) -> Trial:
        ending = epilogue_for(scenario.actions, self.prompts) if epilogue else ()
        key = replace(scenario, actions=scenario.actions + ending)
        if key not in self.trials:
            run = await self._run_to_recovery(
                _bounded(scenario) if self._has_run_away else scenario, ending
            )
            self._has_run_away |= (
                run.record.halt is not None and run.record.halt.reason == "runaway"
            )
            self.trials[key] = self._judge(run)
            await self._remember(self.trials[key])
            await self._leaks.check_now_and_then(len(self.trials))
        return self.trials[key]

    async def _remember(self, trial: Trial) -> None:
        rules = dict.fromkeys(finding.rule for finding in trial.verdict.findings)
        body = self._judge(trial.run.body) if rules and trial.run.body is not trial.run else trial
        for rule in rules:
            if rule not in self.smallest:
                await self._leaks.check()
            if rule not in self.smallest or self._is_smaller(rule, trial):
                self.smallest[rule] = trial
            if body.breaking(rule) and self._is_smaller(rule, body):
                # The teardown now follows at once, and may end what the epilogue let go on.
                await self.attempt(body.run.scenario, epilogue=False)

    def _is_smaller(self, rule: str, trial: Trial) -> bool:
        return rule not in self._shrunk and trial.weight(rule) < self.smallest[rule].weight(rule)

    async def _run(self, scenario: Scenario, epilogue: tuple[Action, ...] = ()) -> Run:
        try:
            run = await self.runner.play(scenario, epilogue)
        except HarnessError as error:
            if not epilogue or isinstance(error, Inapplicable):
                raise
            run = await self.runner.play(scenario)  # which raises if the epilogue was not the cause
            self.lacks_epilogue = True
        run.compare_with(await self.controls.of(run.scenario.actions))
        return run

    async def _run_to_recovery(self, scenario: Scenario, epilogue: tuple[Action, ...]) -> Run:
        """A short pause comes first, because hours of a worker's polling are slow to simulate."""
        run = await self._run(scenario, epilogue)
        if PAUSE in run.played and not self._has_recovered(run.record, PAUSE.seconds):
            longer = replace(scenario, actions=with_long_pause(scenario.actions))
            run = await self._run(longer, with_long_pause(epilogue))
        if LONG_PAUSE in run.played:
            # An application that picks its models by chance differs from most of its controls.
            for seed in range(1, _CONTROL_SEEDS):
                if self._has_recovered(run.record, LONG_PAUSE.seconds):
                    break
                other = await self.controls.of(run.scenario.actions, seed)
                if self._has_recovered(replace(run.record, control=other), LONG_PAUSE.seconds):
                    run.compare_with(other)
        return run

    def _has_recovered(self, record: Record, pause: float) -> bool:
        return not any(recovery.check(Analysis(record, self.policy.answer), pause))

    def _judge(self, run: Run) -> Trial:
        policy = self.policy.for_scenario(run.scenario.actions).ignoring(self.ignored)
        verdict = policy.judge(with_sdk_errors(run.record, policy.specs))
        return self._without_known(Trial(run, verdict))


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
