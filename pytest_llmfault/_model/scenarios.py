"""Scenarios: what `verify` does to a fresh application, as data. Each action is a harness call."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.targets import Target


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
    # A target: the seconds count from its last failure, whatever the application did after that.
    since: str | None = None


@dataclass(frozen=True, slots=True)
class Inject:
    faults: tuple[Fault, ...]
    target: str | None = None


@dataclass(frozen=True, slots=True)
class Outage:
    """Lasts until it is healed."""

    fault: Fault
    target: str | None = None


@dataclass(frozen=True, slots=True)
class Heal:
    target: str | None = None


Action = Ask | AskTogether | Wait | Inject | Outage | Heal


@dataclass(frozen=True, slots=True)
class Scenario:
    actions: tuple[Action, ...]
    seed: int = 0
    clause: str = field(default="", compare=False)  # what a directed scenario probes

    @property
    def faults(self) -> Iterator[Fault]:
        for action in self.actions:
            if isinstance(action, Inject):
                yield from action.faults
            elif isinstance(action, Outage):
                yield action.fault


def probe(clause: str, *actions: Action) -> Scenario:
    return Scenario(actions, clause=clause)


@dataclass(frozen=True, slots=True, kw_only=True)
class Stop:
    """A model that the application has been seen to ask."""

    target: str
    request: Request  # the first that it got
    way: tuple[Outage, ...]  # what must be down for the application to get here
    faults: tuple[Fault, ...]  # one of every kind that can apply to its requests
    turns: int  # its requests in one call, while it is healthy
    attempts: int  # and while it is down
    sdk_attempts: int  # how many of those one call of the SDK makes


@dataclass(frozen=True, slots=True, kw_only=True)
class Terrain:
    """What a survey has learned of an application, so that scenarios can be aimed."""

    stops: tuple[Stop, ...]  # in the order in which they were reached
    prompts: tuple[str, ...]  # that it accepts
    twins: tuple[tuple[str, str], ...]  # long prompts that differ in one place only
    is_async: bool

    @property
    def ask(self) -> Ask:
        return Ask(self.prompts[0])

    @property
    def faults(self) -> tuple[Fault, ...]:
        return tuple(dict.fromkeys(fault for stop in self.stops for fault in stop.faults))

    def asks(self) -> Iterator[Ask]:
        """Calls with prompts not seen before, for as long as there are any."""
        while True:
            yield from map(Ask, self.prompts)

    def matching(self, target: str | None) -> list[Stop]:
        aim = Target.parse(target)
        return [stop for stop in self.stops if aim.matches(stop.request)]

    def everywhere(self, fault: Fault) -> tuple[Outage, ...]:
        """An outage of every model to which the fault can apply."""
        unfit = [s for s in self.stops if fault in self.faults and fault not in s.faults]
        if not unfit:
            return (Outage(fault),)
        return tuple(Outage(fault, stop.target) for stop in self.stops if stop not in unfit)
