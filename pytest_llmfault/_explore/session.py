"""Plays scenarios, judges them, and remembers the smallest that breaks each rule."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pytest_llmfault import _checks
from pytest_llmfault._explore.leaks import LeakWatch
from pytest_llmfault._explore.player import Player, Run
from pytest_llmfault._explore.shrinking import Size, shrink, size
from pytest_llmfault._model.errors import Finding, Inapplicable
from pytest_llmfault._model.project import projects
from pytest_llmfault._model.scenarios import Action, Inject, Outage, Scenario

__tracebackhide__ = True

# Randomness that does not come from `random` may need a few runs to show a bug again.
_REPLAYS = 10


@dataclass(frozen=True)
class Policy:
    """The arguments of `check`."""

    specs: tuple[_checks.Spec, ...] = ()
    answer: Callable[[Any], str] | None = None
    strict: bool = False
    ignore: tuple[str, ...] = ()

    def specs_for(self, actions: Sequence[Action]) -> list[_checks.Spec]:
        """A spec that needs no traffic is judged once, in the scenario that has none."""
        return [spec for spec in self.specs if spec.needs_sdk_errors != bool(actions)]


@dataclass(frozen=True)
class Trial:
    run: Run
    verdict: _checks.Verdict

    def breaking(self, rule: str) -> list[Finding]:
        return [finding for finding in self.verdict.findings if finding.rule == rule]

    def weight(self, rule: str) -> tuple[bool, int, int, Size]:
        """Sorts first the trial that best shows a rule: as an error, and in few steps."""
        is_error = any(finding.level == "error" for finding in self.breaking(rule))
        record = self.run.record
        return not is_error, len(record.calls), len(record.attempts), size(self.run.scenario)


class Session:
    def __init__(self, player: Player, policy: Policy, leaks: LeakWatch) -> None:
        self.player = player
        self.policy = policy
        self.trials: dict[Scenario, Trial] = {}
        self.smallest: dict[str, Trial] = {}  # by rule
        self.opening: tuple[Action, ...] = ()  # what every scenario must begin with
        self._leaks = leaks
        self.ignored = (*policy.ignore, *projects[-1].ignore)
        self._has_run_away = False
        self._doubts: dict[str, set[tuple[str, ...]]] = defaultdict(set)
        self._shrunk: set[str] = set()

    async def play(self, scenario: Scenario) -> Run:
        return (await self._trial(scenario)).run

    async def attempt(self, scenario: Scenario) -> Trial | None:
        """None if a fault of the scenario met a request that it makes no sense for."""
        try:
            return await self._trial(scenario)
        except Inapplicable:
            return None

    def fails(self, rule: str) -> bool:
        return any(finding.rule == rule for finding in self.smallest[rule].verdict.failures)

    def failures(self) -> list[str]:
        """The rules that fail the test, less those that only show another's bug."""
        failing = [rule for rule in self.smallest if self.fails(rule)]
        return [rule for rule in failing if not self.causes_of(rule)] or failing

    def causes_of(self, rule: str) -> set[str]:
        """The failing rules that explain this one, if each of its cases has such a cause."""
        causes = [
            {other for other in unless if other in self.smallest and self.fails(other)}
            for unless in self._doubts[rule]
        ]
        return set().union(*causes) if all(causes) else set()

    async def shrink_failures(self) -> None:
        # Shrinking one failure may turn up another.
        while rule := next((rule for rule in self.failures() if rule not in self._shrunk), None):
            self._shrunk.add(rule)
            await self._shrink(rule)

    async def recurs(self, rule: str) -> bool:
        for _ in range(_REPLAYS):
            trial = self._judge(await self.player.play(self.smallest[rule].run.scenario))
            await self._leaks.check()
            if trial.breaking(rule):
                return True
        return False

    async def _shrink(self, rule: str) -> None:
        async def adopt(scenario: Scenario) -> bool:
            trial = await self.attempt(scenario)
            if trial is None or all(finding.rule != rule for finding in trial.verdict.failures):
                return False
            self.smallest[rule] = trial
            return True

        await shrink(self.smallest[rule].run.scenario, adopt)

    async def _trial(self, scenario: Scenario) -> Trial:
        if scenario.actions and scenario.actions[: len(self.opening)] != self.opening:
            scenario = replace(scenario, actions=self.opening + scenario.actions)
        if scenario not in self.trials:
            run = await self.player.play(_bounded(scenario) if self._has_run_away else scenario)
            self._has_run_away |= run.runaway is not None
            trial = self.trials[scenario] = self._judge(run)
            for finding in trial.verdict.findings:
                self._doubts[finding.rule].add(getattr(finding, "unless", ()))
            for rule in dict.fromkeys(finding.rule for finding in trial.verdict.findings):
                if rule not in self.smallest:
                    await self._leaks.check()
                best = self.smallest.setdefault(rule, trial)
                if rule not in self._shrunk and trial.weight(rule) < best.weight(rule):
                    self.smallest[rule] = trial
        return self.trials[scenario]

    def _judge(self, run: Run) -> Trial:
        policy = self.policy
        specs = policy.specs_for(run.scenario.actions)
        record = run.record
        if specs and not run.scenario.actions:
            record = replace(record, sdk_errors=self.player.harness._record(specs).sdk_errors)
        verdict = _checks.judge(
            record, specs, answer=policy.answer, strict=policy.strict, ignore=self.ignored
        )
        if run.runaway and not verdict.failures and "retry-storm" not in self.ignored:
            verdict = _with_endless_loop(verdict, run)
        return Trial(run, verdict)


def _with_endless_loop(verdict: _checks.Verdict, run: Run) -> _checks.Verdict:
    """For a loop that changes its request each time round, which no rule takes for retries."""
    breach = _checks.all_rules()["retry-storm"].broken(
        run.record.attempts[-1:], expected="the call ends", observed=str(run.runaway)
    )
    return replace(verdict, findings=[breach, *verdict.findings], failures=[breach])


def _bounded(scenario: Scenario) -> Scenario:
    """Ends each outage after a while. It takes hundreds of requests to prove a loop endless."""
    actions = (
        Inject((replace(action.fault, times=30),), action.target)
        if isinstance(action, Outage)
        else action
        for action in scenario.actions
    )
    return replace(scenario, actions=tuple(actions))
