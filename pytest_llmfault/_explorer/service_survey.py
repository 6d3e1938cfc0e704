"""Learns which declared services an application reaches, and how."""

from collections.abc import Sequence
from dataclasses import replace

from pytest_llmfault import faults
from pytest_llmfault._analysis.attempts import REQUEST_TIMEOUT
from pytest_llmfault._explorer.explorer import Explorer
from pytest_llmfault._explorer.playing_along.branches import Branch
from pytest_llmfault._model.catalogue import plain_faults
from pytest_llmfault._model.events import Attempt, Record
from pytest_llmfault._model.profiles import Endpoint, ServiceEndpoint, stages_among
from pytest_llmfault._model.scenarios import Ask, Inject, Outage, PlayAlong, scenario_for
from pytest_llmfault._model.services import ServiceRequest, is_write
from pytest_llmfault._specs.spec import DOWN, SETTLE
from pytest_llmfault._wire.services import why_inapplicable

__tracebackhide__ = True

_Setup = tuple[Outage | Inject | PlayAlong, ...]
# A 404 is left out: to a service it is an answer, which the application may rightly believe.
_FAULTS = tuple(
    fault
    for fault in (*plain_faults(), REQUEST_TIMEOUT, faults.http(520))
    if fault.severity and fault != faults.overloaded() and not why_inapplicable(fault)
)


async def find_services(
    explorer: Explorer,
    ask: Ask,
    healthy: Record,
    models: Sequence[Endpoint],
    branches: Sequence[Branch],
) -> tuple[ServiceEndpoint, ...]:
    """The services that a healthy call reaches, then those that a reply or a failure leads to."""

    async def requests(setup: _Setup) -> dict[str, list[Attempt]]:
        trial = await explorer.attempt(scenario_for("reaching each service", *setup, ask, SETTLE))
        record = trial.observation.body.record if trial else Record()
        began = min((call.start_order for call in record.calls), default=0)
        found: dict[str, list[Attempt]] = {}
        for attempt in record.all_attempts:
            if isinstance(attempt.request, ServiceRequest) and attempt.start_order > began:
                found.setdefault(attempt.target, []).append(attempt)
        return found

    services: dict[str, ServiceEndpoint] = {}
    setups: list[_Setup] = [
        (),
        *((branch.replies,) for branch in branches),
        *((script,) for script in calling_every_tool(models)),
        (Outage(DOWN),),
    ]
    while setups and len(services) < len(healthy.services):
        setup = setups.pop(0)
        for target, sent in (await requests(setup)).items():
            if target in services:
                continue
            setups.append(down := (*setup, Outage(DOWN, target)))
            writes = tuple(done for done, each in enumerate(sent) if is_write(each.request))
            fitting = (*_FAULTS, faults.response_lost()) if writes else _FAULTS
            services[target] = ServiceEndpoint(
                target=target,
                stages=tuple(
                    replace(stage, faults=fitting) for stage in stages_among(sent, target)
                ),
                setup=setup,
                attempts=len((await requests(down)).get(target, sent)),
                sdk_attempts=1,
                writes=writes,
            )
    return tuple(services.values())


def calling_every_tool(models: Sequence[Endpoint]) -> list[Inject]:
    """Scripts that make each model call a tool, even if the user's replies call none."""
    return [
        model.inject(faults.tool_loop(times=len(model.request.tools)))
        for model in models
        if not model.setup and faults.tool_loop() in model.faults
    ]
