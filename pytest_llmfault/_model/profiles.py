"""What an explorer has learned of an application, so that scenarios can be aimed."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.scenarios import (
    Action,
    Aim,
    Ask,
    Inject,
    Outage,
    PlayAlong,
    Scenario,
    scenario_for,
)
from pytest_llmfault._model.stages import StageKey, stage_of
from pytest_llmfault._model.targets import Target

Name = Callable[[Request], str]  # gives the target by which scenarios name a request's model


@dataclass(frozen=True, slots=True, kw_only=True)
class StageProfile:
    """The requests that one stage of a healthy call sends to one model or service."""

    target: str
    key: StageKey
    request: Request  # the first
    positions: tuple[int, ...]  # for each request, how many the call has sent to the target before
    faults: tuple[Fault, ...] = ()  # one fault of every kind that can apply to the first

    def aim(self, fault: Fault | None) -> Aim:
        return Aim(self.target, self.key, fault)


def stages_among(attempts: Sequence[Attempt], target: str) -> list[StageProfile]:
    """`attempts` are all that one call has sent to the target."""
    positions: dict[StageKey, list[int]] = {}
    for position, attempt in enumerate(attempts):
        positions.setdefault(stage_of(attempt), []).append(position)
    return [
        StageProfile(target=target, key=key, request=attempts[own[0]].request, positions=tuple(own))
        for key, own in positions.items()
    ]


class Handling(NamedTuple):
    """How the application handled one fault that lasted from one stage on."""

    outcome: Hashable  # Faults with equal outcomes are equivalent at that stage.
    # After so many failures, one of the application's retries or stages sent the next request.
    layers: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Endpoint:
    """A model or a service that the application has been seen to ask."""

    target: str
    stages: tuple[StageProfile, ...]  # in the order of their first requests
    setup: tuple[Outage | Inject | PlayAlong, ...]  # what makes the application reach it
    attempts: int  # how many requests one call sends to it while it is down
    sdk_attempts: int  # how many of those attempts one call of the SDK makes

    @property
    def request(self) -> Request:
        """The first request that it got."""
        return self.stages[0].request

    @property
    def faults(self) -> tuple[Fault, ...]:
        return self.stages[0].faults

    @property
    def outages(self) -> list[Outage]:
        """Those after which the application falls back to it."""
        return [action for action in self.setup if isinstance(action, Outage)]

    @property
    def turns(self) -> int:
        """How many requests one call sends to it while it is healthy."""
        return sum(len(stage.positions) for stage in self.stages)

    def scenario(self, clause: str, *actions: Action, aim: Aim | None = None) -> Scenario:
        """A scenario whose actions begin once the application can reach this endpoint."""
        return replace(scenario_for(clause, *self.setup, *actions), aim=aim)

    def inject(self, *faults: Fault) -> Inject:
        return Inject(faults, self.target)

    def outage(self, fault: Fault) -> Outage:
        return Outage(fault, self.target)


@dataclass(frozen=True, slots=True, kw_only=True)
class ServiceEndpoint(Endpoint):
    writes: tuple[int, ...]  # for each write of a healthy call, how many requests come before it


@dataclass(frozen=True, slots=True, kw_only=True)
class BranchEndpoint(Endpoint):
    """A model as it is asked after other healthy replies. Its `stages` are met nowhere else."""

    repeated_stages: tuple[StageProfile, ...]  # Only here do they ask more than once in a call.


@dataclass(frozen=True, slots=True, kw_only=True)
class Turn:
    """A later call of a conversation in which something new happens, such as a summary."""

    before: tuple[Ask, ...]
    ask: Ask
    after: tuple[Ask, ...]
    endpoints: tuple[Endpoint, ...]  # one for each of its healthy requests, in order


@dataclass(frozen=True, slots=True, kw_only=True)
class AppProfile:
    endpoints: tuple[Endpoint, ...]  # in the order in which they were reached
    prompts: tuple[str, ...]  # prompts that the application accepts
    similar_prompts: tuple[tuple[str, str], ...]  # long pairs that differ in one place
    services: tuple[ServiceEndpoint, ...] = ()  # These are not among `endpoints`.
    branches: tuple[BranchEndpoint, ...] = ()  # Nor are these.
    can_overlap: bool
    can_cancel: bool = False
    most_calls: int | None = None  # in one of the default scenarios
    # The watched tools that a call can run, each with what makes the model call it.
    tools: Mapping[str, tuple[Action, ...]] = field(default_factory=dict)
    tool_setup: tuple[Inject, ...] = ()  # what makes it call one, if it does not by itself
    # How the connection to each of those tools can fail.
    tool_faults: Mapping[str, tuple[Fault, ...]] = field(default_factory=dict)
    turns: tuple[Turn, ...] = ()
    other_routes: tuple[Ask, ...] = ()  # a prompt for each set of models that these do not reach
    unchecked: tuple[str, ...] = ()  # what cannot be judged or tried, and why
    # A search adds these once it has tried each fault at each stage.
    handlings: Mapping[Aim, Handling] = field(default_factory=dict)

    @property
    def ask(self) -> Ask:
        return Ask(self.prompts[0])

    @property
    def stages(self) -> list[StageProfile]:
        """Those of the models."""
        return [stage for endpoint in self.endpoints for stage in endpoint.stages]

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

    def one_of_each_class(self, faults: Iterable[Fault], *stages: StageProfile) -> list[Fault]:
        """Leaves out each fault that is equivalent to an earlier one, at all of these stages."""
        firsts: dict[Hashable, Fault] = {}
        for fault in faults:
            # A fault that has not been tried is in a class of its own.
            known = (self.handlings.get(stage.aim(fault)) for stage in stages)
            firsts.setdefault(tuple(each.outcome if each else fault for each in known), fault)
        return list(firsts.values())

    def bursts(self, stage: StageProfile, fault: Fault) -> list[Fault]:
        """The fault as often as it takes to exhaust each layer of retries at the stage."""
        handling = self.handlings.get(stage.aim(fault))
        return [replace(fault, times=count) for count in handling.layers] if handling else []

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
