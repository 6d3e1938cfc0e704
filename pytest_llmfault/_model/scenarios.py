"""Scenarios: what an explorer does to a fresh subject, as data. Each action is a harness call."""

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


Action = Ask | AskTogether | Wait | Inject | Outage | Heal | Cancel


@dataclass(frozen=True, slots=True)
class Scenario:
    actions: tuple[Action, ...]
    seed: int = 0
    clause: str = field(default="", compare=False)  # what the scenario sets out to test

    def followed_by(self, actions: tuple[Action, ...]) -> "Scenario":
        return Scenario(self.actions + actions, self.seed, self.clause)

    @property
    def faults(self) -> Iterator[Fault]:
        for action in self.actions:
            if isinstance(action, Inject):
                yield from action.faults
            elif isinstance(action, Outage):
                yield action.fault


def prompts_of(action: Action) -> tuple[str, ...]:
    if isinstance(action, AskTogether):
        return action.prompts
    return (action.prompt,) if isinstance(action, Ask) else ()


def scenario_for(clause: str, *actions: Action) -> Scenario:
    return Scenario(actions, clause=clause)


@dataclass(frozen=True, slots=True, kw_only=True)
class Endpoint:
    """A model or a service that the application has been seen to ask."""

    target: str
    request: Request  # the first request that it got
    setup: tuple[Outage | Inject, ...]  # the faults that make the application reach it
    faults: tuple[Fault, ...]  # one fault of every kind that can apply to its requests
    turns: int  # how many requests one call sends to it while it is healthy
    attempts: int  # how many requests one call sends to it while it is down
    sdk_attempts: int  # how many of those attempts one call of the SDK makes

    def scenario(self, clause: str, *actions: Action) -> Scenario:
        """A scenario whose actions begin once the application can reach this endpoint."""
        return scenario_for(clause, *self.setup, *actions)

    def inject(self, *faults: Fault) -> Inject:
        return Inject(faults, self.target)

    def outage(self, fault: Fault) -> Outage:
        return Outage(fault, self.target)


@dataclass(frozen=True, slots=True, kw_only=True)
class ServiceEndpoint(Endpoint):
    writes: tuple[int, ...]  # for each write of a healthy call, how many requests come before it


@dataclass(frozen=True, slots=True, kw_only=True)
class Turn:
    """A later call of a conversation in which something new happens, such as a summary."""

    before: tuple[Ask, ...]
    ask: Ask
    after: tuple[Ask, ...]
    endpoints: tuple[Endpoint, ...]  # one for each of its healthy requests, in order


@dataclass(frozen=True, slots=True, kw_only=True)
class AppProfile:
    """What a survey has learned of an application, so that scenarios can be aimed."""

    endpoints: tuple[Endpoint, ...]  # in the order in which they were reached
    prompts: tuple[str, ...]  # prompts that the application accepts
    similar_prompts: tuple[tuple[str, str], ...]  # long pairs that differ in one place
    services: tuple[ServiceEndpoint, ...] = ()  # These are not among `endpoints`.
    can_overlap: bool
    can_cancel: bool = False
    tools: tuple[str, ...] = ()  # the watched tools that a call runs
    tool_setup: tuple[Inject, ...] = ()  # what makes the model call them, if it does not by itself
    tool_faults: tuple[Inject, ...] = ()  # how the connections to those tools can fail
    turns: tuple[Turn, ...] = ()
    other_routes: tuple[Ask, ...] = ()  # a prompt for each set of models that these do not reach
    unchecked: tuple[str, ...] = ()  # what cannot be judged or tried, and why

    @property
    def ask(self) -> Ask:
        return Ask(self.prompts[0])

    @property
    def healthy_endpoints(self) -> list[Endpoint]:
        """The endpoints that a call reaches when nothing fails."""
        return [endpoint for endpoint in self.endpoints if not endpoint.setup]

    @property
    def healthy_services(self) -> list[ServiceEndpoint]:
        return [service for service in self.services if not service.setup]

    @property
    def faults(self) -> tuple[Fault, ...]:
        return tuple(
            dict.fromkeys(fault for endpoint in self.endpoints for fault in endpoint.faults)
        )

    def new_calls(self) -> Iterator[Ask]:
        """Yields calls without end. A prompt is repeated only when all have been used."""
        while True:
            yield from map(Ask, self.prompts)

    def matching(self, target: str | None) -> list[Endpoint]:
        wanted = Target.parse(target)
        return [
            known for known in (*self.endpoints, *self.services) if wanted.matches(known.request)
        ]

    def everywhere(self, fault: Fault) -> tuple[Outage, ...]:
        """An outage of every model to which the fault can apply."""
        unfit = [e for e in self.endpoints if fault in self.faults and fault not in e.faults]
        if not unfit:
            return (Outage(fault),)
        return tuple(endpoint.outage(fault) for endpoint in self.endpoints if endpoint not in unfit)
