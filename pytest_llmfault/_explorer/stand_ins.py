"""Simulates an undeclared host as a service, if the application accepts an empty reply from it."""

from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import urlsplit

from pytest_llmfault import _wire
from pytest_llmfault._explorer.executor import Executor, Job
from pytest_llmfault._explorer.forks import ForkExecutor
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.observations import Observation
from pytest_llmfault._model.outside_hosts import download_from, host_of, is_telemetry
from pytest_llmfault._model.services import ServiceRequest, Undeclared
from pytest_llmfault._provider.outside import refused_host
from pytest_llmfault._provider.services import Service
from pytest_llmfault._simulation.forking.messages import raised_by
from pytest_llmfault._simulation.simulation import MethodCall
from pytest_llmfault._specs import Verdict
from pytest_llmfault._subjects.subject import Play

__tracebackhide__ = True

_EMPTY_REPLIES: tuple[object, ...] = ({}, [])
_MOST_HOSTS = 12  # An application may take its hosts from the replies.


@dataclass
class TriedHosts:
    """The origins that one search has tried, and the services that stand in for some of them."""

    tried: set[str] = field(default_factory=set)
    services: list[Service] = field(default_factory=list)


class StandInExecutor(Executor):
    """Decides on each host in the first scenario that meets it, and then plays that one again.

    So no other part of a search ever sees a host that is down at first and simulated later.
    """

    def __init__(self, *args: Any, hosts: TriedHosts | None = None, **kwargs: Any) -> None:
        """Executors that play the same application may share their `hosts`."""
        super().__init__(*args, **kwargs)
        self._hosts = hosts or TriedHosts()

    def __enter__(self) -> Self:
        super().__enter__()
        simulation = self.conditions.simulation
        self._exits.callback(setattr, simulation, "shared_setup", simulation.shared_setup)
        simulation.shared_setup += tuple(map(_declaration, self._hosts.services))
        return self

    def unchecked(self) -> list[str]:
        is_audit = self.project.confinement and self.project.confinement.is_audit
        how = "a [[tool.llmfault.audit.services]] table" if is_audit else "llmfault.service()"
        notes = [
            f"What follows a real answer from {service.url}. That was simulated as the service "
            f"{service.name}, which answers {service.reply}. Give another reply with {how}."
            for service in self._hosts.services
        ]
        return [*notes, *super().unchecked()]

    async def run(self, job: Job) -> tuple[Observation, Verdict]:
        learned = self.subject.learned
        while True:
            try:
                outcome = await super().run(job)
            except HarnessError:
                raise
            except (Exception, SystemExit):  # It may need a host in order to start.
                met = Record(
                    undeclared=tuple(learned.undeclared.values()),
                    refused_hosts=tuple(learned.refused_hosts),
                )
                if not await self._declares_a_host(met, job.play):
                    raise
            else:
                if not await self._declares_a_host(outcome[0].record, job.play):
                    return outcome

    async def _declares_a_host(self, record: Record, play: Play) -> bool:
        """A host that the test's own mock or server has answered for is left alone."""
        learned, tried = self.subject.learned, self._hosts.tried
        for request in record.undeclared:
            host = host_of(request)
            is_down = host in record.refused_hosts or host in record.unknown_hosts
            if not is_down or request.origin in tried or len(tried) >= _MOST_HOSTS:
                continue
            if download_from(host, request) or is_telemetry(host, request):
                continue
            tried.add(request.origin)
            for reply in _EMPTY_REPLIES:
                service = Service.parse(self._free_name(request, record), request.origin, reply)
                if await self._is_accepted(service, play):
                    self.conditions.simulation.shared_setup += (_declaration(service),)
                    self._hosts.services.append(service)
                    learned.undeclared.pop(request.origin, None)
                    learned.refused_hosts.discard(host)
                    return True
        return False

    async def _is_accepted(self, service: Service, play: Play) -> bool:
        simulation, learned = self.conditions.simulation, self.subject.learned
        setup = simulation.shared_setup
        met = dict(learned.undeclared), set(learned.refused_hosts)
        self._end_forks()
        simulation.shared_setup += (_declaration(service),)
        try:
            # A play with a lambda cannot be sent to a shared fork, and so gets one of its own.
            trial = play._replace(
                recording="errors",
                reads_files=True,
                prepare=lambda: play.prepare and play.prepare(),
            )
            return _has_accepted((await super().run(Job(trial)))[0], service)
        except (Exception, SystemExit) as error:
            return refused_host(raised_by(error)) not in (None, urlsplit(service.url).hostname)
        finally:
            simulation.shared_setup = setup
            learned.undeclared, learned.refused_hosts = met

    def _end_forks(self) -> None:
        """A fork keeps the services that were declared when it was made."""

    def _free_name(self, request: Undeclared, record: Record) -> str:
        taken = {*record.services, *(service.name for service in self._hosts.services)}
        names = (request.name, *(f"{request.name}-{n}" for n in range(2, len(taken) + 3)))
        return next(name for name in names if name not in taken)


class StandInForkExecutor(StandInExecutor, ForkExecutor):
    _end_forks = ForkExecutor._end_forks


def _declaration(service: Service) -> tuple[Any, MethodCall]:
    call = MethodCall("service", (service.name, service.url), {"reply": service.reply})
    return lambda run: run.provider.services.declare(service), call


def _has_accepted(observation: Observation, service: Service) -> bool:
    record = observation.record
    sent = {
        attempt.number: attempt.request
        for attempt in record.attempts_on("service")
        if attempt.request.model == service.name and isinstance(attempt.request, ServiceRequest)
    }
    if not sent or any(map(_may_ask_a_model, sent.values())):
        return False
    is_stored = str(service.reply) in map(str.strip, observation.written.values())
    return not (is_stored or record.halt or _has_failed_after(record, set(sent)))


def _may_ask_a_model(request: ServiceRequest) -> bool:
    fields = request.body if isinstance(request.body, dict) else {}
    is_shaped_so = not fields.keys().isdisjoint(("model", "messages", "prompt", "inputs"))
    return is_shaped_so or _wire.may_be_llm(request.method, request.path)


def _has_failed_after(record: Record, attempts: set[int]) -> bool:
    """Whether an exception followed one of these replies, whether or not it was caught."""
    errors = (each.raised for each in record.errors if each.after_attempt in attempts)
    return any(not error.is_a(ImportError) and not refused_host(error) for error in errors)
