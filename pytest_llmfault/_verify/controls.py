"""The epilogue that ends each scenario, and the control that each is compared with."""

import re
from collections.abc import Sequence

from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.scenarios import (
    Action,
    Ask,
    AskTogether,
    Cancel,
    Heal,
    Inject,
    Outage,
    Scenario,
    Wait,
)
from pytest_llmfault._specs.defaults.recovery import RECOVERY_TIME
from pytest_llmfault._specs.spec import PAUSE, SLOW
from pytest_llmfault._verify.runner import Runner

__tracebackhide__ = True

LONG_PAUSE = Wait(RECOVERY_TIME)
# A limiter that adapts needs both successes and time to widen again.
_MORE_CROWDS, _BETWEEN_CROWDS = 5, Wait(600)
_NUMBERED = re.compile(r"^(?=\d+\. )")


def epilogue_for(actions: Sequence[Action], prompts: Sequence[str]) -> tuple[Action, ...]:
    """The faults stop, time passes, and the last prompt is asked again, and then a new one."""
    asked = [p for action in actions for p in prompts_of(action)]
    has_trouble = any(isinstance(action, Inject | Outage | Cancel) for action in actions)
    if not asked or not has_trouble or PAUSE in actions or LONG_PAUSE in actions:
        return ()
    new = [prompt for prompt in prompts if prompt not in asked][:1]
    return Heal(), PAUSE, *map(Ask, (asked[-1], *new))


def with_long_pause(actions: tuple[Action, ...]) -> tuple[Action, ...]:
    """Gives the application longer to recover and, if overlapping calls end it, more of those."""
    longer = [LONG_PAUSE if action == PAUSE else action for action in actions]
    if PAUSE in actions and isinstance(crowd := actions[-1], AskTogether):
        for number in range(1, _MORE_CROWDS + 1):
            # A cache must not answer. Prompts are numbered only if the application takes any.
            prompts = (_NUMBERED.sub(str(number), prompt) for prompt in crowd.prompts)
            longer += (_BETWEEN_CROWDS, AskTogether(tuple(prompts)))
    return tuple(longer)


def without_faults(actions: Sequence[Action]) -> tuple[Action, ...]:
    """The calls of a scenario. Most waits are left out, so that many scenarios share a control."""
    kept = (PAUSE, LONG_PAUSE, SLOW)
    return tuple(a for a in actions if isinstance(a, Ask | AskTogether) or a in kept)


def prompts_of(action: Action) -> tuple[str, ...]:
    if isinstance(action, AskTogether):
        return action.prompts
    return (action.prompt,) if isinstance(action, Ask) else ()


class Controls:
    """Plays each distinct sequence of calls once."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._records: dict[Scenario, Record | None] = {}

    def lacking(self, actions: Sequence[Action]) -> list[Scenario]:
        """What `of` would have to play."""
        healthy = Scenario(without_faults(actions))
        return [] if healthy in self._records else [healthy]

    async def of(self, actions: Sequence[Action], seed: int = 0) -> Record | None:
        """None if the calls cannot be made, as when a cassette holds no reply to them."""
        healthy = Scenario(without_faults(actions), seed)
        if healthy not in self._records:
            try:
                self._records[healthy] = (await self._runner.play(healthy)).record
            except HarnessError:
                self._records[healthy] = None
        return self._records[healthy]
