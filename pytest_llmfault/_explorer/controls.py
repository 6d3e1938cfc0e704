"""The control that each scenario is compared with: the same calls, with no fault."""

from collections.abc import Iterable, Sequence

from pytest_llmfault._explorer.epilogues import LONG_PAUSE
from pytest_llmfault._explorer.executor import Executor, Job
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.observations import Observation
from pytest_llmfault._model.scenarios import Action, Ask, AskTogether, Scenario
from pytest_llmfault._specs.spec import PAUSE, SLOW
from pytest_llmfault._subjects.subject import Play

__tracebackhide__ = True


def without_faults(actions: Sequence[Action]) -> tuple[Action, ...]:
    """The calls of a scenario. Most waits are left out, so that many scenarios share a control."""
    kept = (PAUSE, LONG_PAUSE, SLOW)
    return tuple(a for a in actions if isinstance(a, Ask | AskTogether) or a in kept)


class Controls:
    """Plays each distinct sequence of calls once."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._records: dict[Scenario, Record | None] = {}

    def adopt(self, healthy: Observation) -> None:
        """Takes a healthy run that has been played already."""
        self._records[healthy.scenario] = healthy.record

    async def prepare(self, scenarios: Iterable[Scenario]) -> None:
        """Plays the controls of these scenarios, side by side if the executor can."""
        healthy = dict.fromkeys(Scenario(without_faults(each.actions)) for each in scenarios)
        lacking = [each for each in healthy if each not in self._records]
        self._executor.expect(Job(Play(each)) for each in lacking)
        for each in lacking:
            await self.of(each.actions)

    async def of(self, actions: Sequence[Action], seed: int = 0) -> Record | None:
        """None if the calls cannot be made, as when a cassette holds no reply to them."""
        healthy = Scenario(without_faults(actions), seed)
        if healthy not in self._records:
            try:
                self._records[healthy] = (await self._executor.observe(Play(healthy))).record
            except HarnessError:
                self._records[healthy] = None
        return self._records[healthy]

    def played(self, actions: Sequence[Action]) -> Record | None:
        """What `of` has already returned for these actions."""
        return self._records[Scenario(without_faults(actions))]
