"""Scenarios: what an explorer does to a fresh subject, as data. Each action is a harness call."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.reply_rules import ReplyRules
from pytest_llmfault._model.stages import StageKey


@dataclass(frozen=True, slots=True)
class Ask:
    prompt: str


@dataclass(frozen=True, slots=True)
class AskTogether:
    """Calls that overlap."""

    prompts: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Wait:
    seconds: float
    # If this names a target, the seconds count from that target's last failure.
    since: str | None = None


@dataclass(frozen=True, slots=True)
class Inject:
    faults: tuple[Fault, ...]
    target: str | None = None


@dataclass(frozen=True, slots=True)
class Outage:
    """A fault that lasts until it is healed."""

    fault: Fault
    target: str | None = None


@dataclass(frozen=True, slots=True)
class Heal:
    target: str | None = None


@dataclass(frozen=True, slots=True)
class Cancel:
    """The caller of the next call goes away."""

    after: float


@dataclass(frozen=True, slots=True)
class PlayAlong:
    """Made-up healthy replies, in place of the search's usual ones, for the whole scenario."""

    rules: ReplyRules


Action = Ask | AskTogether | Wait | Inject | Outage | Heal | Cancel | PlayAlong


class Aim(NamedTuple):
    """One fault at one stage. With no fault, each request of a wide stage gets another."""

    target: str
    stage: StageKey
    fault: Fault | None


@dataclass(frozen=True, slots=True)
class Scenario:
    actions: tuple[Action, ...]
    seed: int = 0
    clause: str = field(default="", compare=False)  # what the scenario sets out to test
    aim: Aim | None = field(default=None, compare=False)  # set if it tries one fault at one stage

    def followed_by(self, actions: tuple[Action, ...]) -> "Scenario":
        return replace(self, actions=self.actions + actions)

    @property
    def faults(self) -> Iterator[Fault]:
        for action in self.actions:
            if isinstance(action, Inject):
                yield from action.faults
            elif isinstance(action, Outage):
                yield action.fault

    @property
    def has_cancel(self) -> bool:
        return any(isinstance(action, Cancel) for action in self.actions)


def prompts_of(action: Action) -> tuple[str, ...]:
    if isinstance(action, AskTogether):
        return action.prompts
    return (action.prompt,) if isinstance(action, Ask) else ()


def replies_in(actions: Iterable[Action], usual: ReplyRules = ()) -> ReplyRules:
    """The made-up replies that hold in a scenario with these actions."""
    return next((action.rules for action in actions if isinstance(action, PlayAlong)), usual)


def scenario_for(clause: str, *actions: Action) -> Scenario:
    return Scenario(actions, clause=clause)
