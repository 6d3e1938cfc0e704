"""The default scenarios that explore a service."""

import glob
from collections.abc import Iterator
from dataclasses import replace

from pytest_llmfault import faults
from pytest_llmfault._model.profiles import AppProfile, ServiceEndpoint
from pytest_llmfault._model.scenarios import Action, Ask, Inject, Scenario, scenario_for
from pytest_llmfault._model.targets import TOOL
from pytest_llmfault._specs.spec import DOWN, SETTLE, inject_after

# So many of a call's requests to one service each get scenarios of their own.
_MOST_POSITIONS = 6


def service_scenarios(profile: AppProfile) -> Iterator[Scenario]:
    for service in profile.services:
        yield from _every_fault(service, profile.ask)
        for clause, trouble in _troubles(service, profile):
            yield service.scenario(clause, trouble, profile.ask, SETTLE)
    for name, setup in profile.tools.items():
        for fault in profile.tool_faults[name]:
            script = Inject((fault,), f"{TOOL}/{glob.escape(name)}")
            yield scenario_for("a tool whose connection fails", *setup, script, profile.ask)


def _every_fault(service: ServiceEndpoint, ask: Ask) -> Iterator[Scenario]:
    told = faults.rate_limit(retry_after=5), faults.unavailable(retry_after=30)
    for fault in (*service.faults, *told):
        clause = "a service's Retry-After" if fault in told else "every fault on every service"
        aim = service.stages[0].aim(fault)
        yield service.scenario(clause, service.outage(fault), ask, SETTLE, aim=aim)


def _troubles(service: ServiceEndpoint, profile: AppProfile) -> Iterator[tuple[str, Action]]:
    for done in range(min(service.turns, _MOST_POSITIONS)):
        yield "a service's fault that passes", inject_after(done, service, DOWN)
        if done == 0:
            continue
        ways = DOWN, faults.connect_error(), faults.hang()
        for fault in profile.one_of_each_class(ways, *service.stages):
            yield (
                "a service that fails in mid-call",
                inject_after(done, service, replace(fault, times=None)),
            )
    for done in service.writes[:_MOST_POSITIONS]:
        for fault in (faults.response_lost(), faults.stream_cut()):
            yield "a write whose response is lost", inject_after(done, service, fault)
