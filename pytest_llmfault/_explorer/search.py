"""Chooses which scenarios an explorer plays, and in which order.

Each fault is tried once at each stage, which sorts the faults into classes. Longer scenarios use
one fault of each class. Those that reach something new are then varied, until nothing new comes.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

from pytest_llmfault import faults
from pytest_llmfault._explorer.budget import SearchStopped, calls_in
from pytest_llmfault._explorer.explorer import Explorer
from pytest_llmfault._explorer.outcomes import handling_of, meaning_of, reached_by
from pytest_llmfault._explorer.trials import Trial
from pytest_llmfault._model.profiles import AppProfile, Handling
from pytest_llmfault._model.scenarios import Aim, Scenario
from pytest_llmfault._subjects.served import fits_real_time

__tracebackhide__ = True

# A search that cannot afford every fault begins with these, which tend to run different code.
_MOST_TELLING = (
    None,  # Every fault in one call.
    faults.unavailable(),
    faults.max_tokens(),
    faults.context_overflow(),
    faults.empty_reply(),
    faults.hang(),
    faults.stream_cut(),
    faults.invalid_json(),
    faults.auth_error(),
    faults.rate_limit(retry_after=30),
    faults.stream_truncated(),
    faults.malformed_body(),
    faults.refusal(),
)
_SHARE_OF_FIRST_FAULTS, _SHARE_OF_LONGER = 0.55, 0.5  # each of the work that is left
_EPILOGUE_CALLS = 2

Propose = Callable[[AppProfile], Iterable[Scenario]]
# Makes a scenario, perhaps from one of those that are worth varying.
Variation = Callable[[Sequence[Scenario]], Scenario]
# Takes the directed scenarios, whose faults and waits it may use.
DrawBatches = Callable[[AppProfile, Sequence[Scenario]], Iterable[Sequence[Variation]]]


class Search:
    """The search of one profile. The explorer notes whatever its budget does not allow."""

    def __init__(
        self,
        explorer: Explorer,
        profile: AppProfile,
        propose: Propose,
        draw: DrawBatches | None = None,
    ) -> None:
        """With `draw`, drawn scenarios follow the directed ones."""
        self._explorer, self._profile, self._draw = explorer, profile, draw
        self._propose = propose
        self._is_exhaustive = explorer.executor.conditions.exhaustive
        self._is_real = explorer.executor.subject.keeps_real_time
        self._reached: set[Hashable] = set()
        self._worth_varying: list[Scenario] = []
        self._single_faults = [each for each in self._proposed(profile) if each.aim]
        # Until a fault has been tried, its meaning is the best guess at its class.
        self._handlings = {aim: _guess(aim) for each in self._single_faults if (aim := each.aim)}
        self._calls_left = {
            each: calls_in(each) for each in (*self._single_faults, *self._longer_scenarios())
        }

    @property
    def calls_left(self) -> int:
        """An estimate of the calls that the directed scenarios have yet to make."""
        return sum(self._calls_left.values())

    async def run(self) -> None:
        explorer = self._explorer
        explorer.prompts = self._profile.prompts
        with explorer.observed_by(self._learn):
            if self._work_of(self._calls_left) > explorer.budget.work_left:
                await self._run_the_most_telling()
                return
            await explorer.attempt_all(_in_turn(self._single_faults, _likely_class))
            longer = self._longer_scenarios()
            self._calls_left = {each: calls_in(each) for each in longer}
            await explorer.attempt_all(_in_turn(longer, lambda each: each.clause))
            if self._draw and not self._is_real:
                await self._vary(
                    self._draw(self._informed_profile(), [*self._single_faults, *longer])
                )

    async def _run_the_most_telling(self) -> None:
        """For a program too dear to play every scenario on. Each stage and clause gets some."""
        explorer, budget = self._explorer, self._explorer.budget
        single = _in_turn(sorted(self._single_faults, key=_how_telling), _likely_class)
        single = _in_turn(single, lambda each: each.aim and each.aim[:2])
        # No fault leads to the code that handles a cancellation or Ctrl-C.
        leaving = sorted((s for s in self._longer_scenarios() if s.has_cancel), key=calls_in)
        await explorer.attempt_all(leaving[:1], epilogue=False)
        first = self._within(single, _SHARE_OF_FIRST_FAULTS * budget.work_left, more_calls=0)
        await explorer.attempt_all(first, epilogue=False)
        longer = _in_turn(self._longer_scenarios(), lambda each: each.clause)
        some = self._within(longer, _SHARE_OF_LONGER * budget.work_left, _EPILOGUE_CALLS)
        await explorer.attempt_all(some)
        await explorer.attempt_all([each for each in single if each not in first], epilogue=False)
        longer = [each for each in self._longer_scenarios() if each not in some]
        await explorer.attempt_all(_in_turn(longer, lambda each: each.clause))
        again = self._within(single, budget.work_left, _EPILOGUE_CALLS)
        await explorer.attempt_all(again)
        if again != single:
            budget.leave_unfinished("the calls that show whether the application recovers")

    def _within(
        self, scenarios: Iterable[Scenario], work: float, more_calls: int
    ) -> list[Scenario]:
        """As many of the first scenarios as take no more than this work."""
        budget, taken = self._explorer.budget, []
        for scenario in scenarios:
            if (needed := budget.work_of(scenario, more_calls)) <= work and budget.affords(
                scenario
            ):
                work -= needed
                taken.append(scenario)
        return taken

    def _work_of(self, scenarios: Iterable[Scenario]) -> int:
        return sum(self._explorer.budget.work_of(each, _EPILOGUE_CALLS) for each in scenarios)

    async def _vary(self, batches: Iterable[Sequence[Variation]]) -> None:
        explorer = self._explorer
        with explorer.budget.until_stopped("drawing scenarios"):
            if explorer.budget.has_stopped:
                raise SearchStopped
            for batch in batches:
                parents, self._worth_varying = self._worth_varying, []
                await explorer.attempt_all([vary(parents) for vary in batch])
                if self._is_exhaustive:
                    self._worth_varying += parents
                if not self._worth_varying or explorer.budget.has_stopped:
                    return

    def _learn(self, scenario: Scenario, trial: Trial) -> None:
        self._calls_left.pop(scenario, None)
        if scenario.aim:
            self._handlings[scenario.aim] = handling_of(scenario.aim, trial)
        if new := reached_by(trial) - self._reached:
            self._reached |= new
            self._worth_varying.append(scenario)

    def _informed_profile(self) -> AppProfile:
        handlings = dict(self._handlings)
        if self._is_exhaustive:
            handlings = {aim: each._replace(outcome=aim.fault) for aim, each in handlings.items()}
        return replace(self._profile, handlings=handlings)

    def _longer_scenarios(self) -> list[Scenario]:
        single = set(self._single_faults)
        return [each for each in self._proposed(self._informed_profile()) if each not in single]

    def _proposed(self, profile: AppProfile) -> list[Scenario]:
        wanted = filter(self._explorer.is_wanted, self._propose(profile))
        return list(dict.fromkeys(filter(fits_real_time, wanted) if self._is_real else wanted))


def _guess(aim: Aim) -> Handling:
    return Handling(meaning_of(aim.fault))


def _how_telling(scenario: Scenario) -> int:
    assert scenario.aim
    fault = scenario.aim.fault
    return _MOST_TELLING.index(fault) if fault in _MOST_TELLING else len(_MOST_TELLING)


def _likely_class(scenario: Scenario) -> Hashable:
    assert scenario.aim
    target, stage, fault = scenario.aim
    return target, stage, meaning_of(fault)


def _in_turn(
    scenarios: Sequence[Scenario], group: Callable[[Scenario], Hashable]
) -> list[Scenario]:
    """The first of each group, then the second of each, and so on. Short ones lead each round.

    A search that is stopped early has then tried something of every kind.
    """
    taken: Counter[Hashable] = Counter()
    rounds = {}
    for scenario in scenarios:
        rounds[scenario] = taken[group(scenario)]
        taken[group(scenario)] += 1
    return sorted(scenarios, key=lambda scenario: (rounds[scenario], calls_in(scenario)))
