"""The epilogue that follows a scenario's faults, to show whether the subject recovers."""

import re
from collections.abc import Sequence

from pytest_llmfault._model.scenarios import (
    Action,
    Ask,
    AskTogether,
    Cancel,
    Heal,
    Inject,
    Outage,
    Wait,
    prompts_of,
)
from pytest_llmfault._specs.defaults.recovery import RECOVERY_TIME
from pytest_llmfault._specs.spec import PAUSE

__tracebackhide__ = True

LONG_PAUSE = Wait(RECOVERY_TIME)
# A limiter that adapts needs both successes and time to widen again.
_MORE_BURSTS, _BETWEEN_BURSTS = 5, Wait(600)
_NUMBERED = re.compile(r"^(?=\d+\. )")


def has_trouble(actions: Sequence[Action]) -> bool:
    return any(isinstance(action, Inject | Outage | Cancel) for action in actions)


def epilogue_for(actions: Sequence[Action], prompts: Sequence[str]) -> tuple[Action, ...]:
    """The faults stop, time passes, and the last prompt is asked again, and then a new one."""
    asked = [p for action in actions for p in prompts_of(action)]
    if not asked or not has_trouble(actions) or PAUSE in actions or LONG_PAUSE in actions:
        return ()
    new = [prompt for prompt in prompts if prompt not in asked][:1]
    return Heal(), PAUSE, *map(Ask, (asked[-1], *new))


def with_long_pause(actions: tuple[Action, ...]) -> tuple[Action, ...]:
    """Gives the application longer to recover and, if overlapping calls end it, more of those."""
    longer = [LONG_PAUSE if action == PAUSE else action for action in actions]
    if PAUSE in actions and isinstance(burst := actions[-1], AskTogether):
        for number in range(1, _MORE_BURSTS + 1):
            # A cache must not answer. Prompts are numbered only if the application takes any.
            prompts = (_NUMBERED.sub(str(number), prompt) for prompt in burst.prompts)
            longer += (_BETWEEN_BURSTS, AskTogether(tuple(prompts)))
    return tuple(longer)
