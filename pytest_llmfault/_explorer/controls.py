"""The control that each scenario is compared with: the same calls, with no fault."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from pytest_llmfault._explorer.budget import SearchBudget, SearchStopped
from pytest_llmfault._explorer.epilogues import LONG_PAUSE
from pytest_llmfault._explorer.executor import Executor, Job
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.observations import Observation
from pytest_llmfault._model.scenarios import Action, Ask, AskTogether, PlayAlong, Scenario
from pytest_llmfault._model.stamps import SECOND_RUN_DELAY
from pytest_llmfault._specs.spec import PAUSE, SLOW
from pytest_llmfault._subjects.subject import Play

__tracebackhide__ = True

_MOST_SECOND_RUNS = 3


def without_faults(actions: Sequence[Action]) -> tuple[Action, ...]:
    """The calls of a scenario. Most waits are left out, so that many scenarios share a control."""
    kept = (PAUSE, LONG_PAUSE, SLOW)
    return tuple(a for a in actions if isinstance(a, Ask | AskTogether | PlayAlong) or a in kept)


class Controls:
    """Plays each distinct sequence of calls once, and a few of them twice.

    The control of each control is a second run, with another seed and start time, and the control
    of that is the first run of the same calls. What differs between those two is noise.
    """

    def __init__(self, executor: Executor, budget: SearchBudget) -> None:
        self._executor, self._budget = executor, budget
        self._records: dict[Scenario, Record | None] = {}
        self._second_runs: list[Record] = []

    def adopt(self, healthy: Observation) -> None:
        """Takes a healthy run that has been played already."""
        self._records[healthy.scenario] = healthy.record

    async def prepare(self, scenarios: Iterable[Scenario]) -> None:
        """Plays the controls of these scenarios, side by side if the executor can."""
        healthy = dict.fromkeys(Scenario(without_faults(each.actions)) for each in scenarios)
        lacking = [each for each in healthy if each not in self._records]
        self._executor.expect(Job(_unrecorded(each)) for each in lacking)
        for each in lacking:
            if self._budget.has_stopped:
                raise SearchStopped
            await self.of(each.actions)

    async def of(self, actions: Sequence[Action], seed: int = 0) -> Record | None:
        """None if the calls cannot be made, as when a cassette holds no reply to them."""
        healthy = Scenario(without_faults(actions), seed)
        if healthy not in self._records:
            record = await self._record_of(_unrecorded(healthy))
            if record:
                record = replace(record, control=await self._second_run_for(healthy, record))
            self._records[healthy] = record
        return self._records[healthy]

    def played(self, actions: Sequence[Action]) -> Record | None:
        """What `of` has already returned for these actions."""
        return self._records[Scenario(without_faults(actions))]

    async def _second_run_for(self, healthy: Scenario, first: Record) -> Record | None:
        """A second run that does all that `first` does. It is played if there is none yet."""
        if not (needed := _senders(first)):
            return None
        for second in self._second_runs:
            if second.control and needed <= _senders(second.control):
                return second
        if len(self._second_runs) == _MOST_SECOND_RUNS:
            return self._second_runs[0]
        again = _unrecorded(replace(healthy, seed=healthy.seed + 1), SECOND_RUN_DELAY)
        # A run that cannot be played counts too, so that it is not tried for every control.
        self._second_runs.append(replace(await self._record_of(again) or Record(), control=first))
        return self._second_runs[-1]

    async def _record_of(self, play: Play) -> Record | None:
        try:
            record = (await self._executor.observe(play)).record
        except HarnessError:
            return None
        self._budget.spend(record)
        return record


def _unrecorded(healthy: Scenario, delay: float = 0) -> Play:
    return Play(healthy, delay=delay, recording="nothing")


def _senders(record: Record) -> set[Hashable]:
    """The lines that send a request, and the tools that run. Each may have noise of its own."""
    return {*(each.site for each in record.all_attempts), *(run.name for run in record.tool_runs)}
