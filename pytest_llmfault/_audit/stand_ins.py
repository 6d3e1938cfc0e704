"""Simulates an undeclared host as a service, if the application accepts an empty reply from it."""

from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from pytest_llmfault import _wire
from pytest_llmfault._explorer.executor import Job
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


class TriedHosts:
    """The hosts that one audit has tried, and the services that it has declared for them."""

    def __init__(self) -> None:
        self.tried: set[str] = set()
        self.services: list[Service] = []

    def notes(self) -> Iterator[str]:
        for service in self.services:
            yield (
                f"{service.url} was simulated as the service {service.name}, which answers "
                f"{service.reply}. To reach the code that reads a real answer, give one in a "
                "[[tool.llmfault.audit.services]] table."
            )


class StandInExecutor(ForkExecutor):
    """Decides on each host in the first scenario that meets it, and then plays that one again.

    So no other part of the audit ever sees a host that is down at first and simulated later.
    """

    def __init__(self, *args: Any, hosts: TriedHosts, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._hosts = hosts

    def notes(self) -> list[str]:
        return [*self._hosts.notes(), *super().notes()]

    async def run(self, job: Job) -> tuple[Observation, Verdict]:
        while True:
            try:
                outcome = await super().run(job)
            except HarnessError:
                raise
            except (Exception, SystemExit):  # It may need a host in order to start.
                met = self.subject.learned.undeclared.values()
                if not await self._declares_one_of(list(met), job.play):
                    raise
            else:
                if not await self._declares_one_of(outcome[0].record.undeclared, job.play):
                    return outcome

    async def _declares_one_of(self, requests: Sequence[Undeclared], play: Play) -> bool:
        learned, tried = self.subject.learned, self._hosts.tried
        for request in requests:
            if request.origin in tried or len(tried) >= _MOST_HOSTS:
                continue
            if host_of(request) not in learned.refused_hosts or not _may_be_a_service(request):
                continue
            tried.add(request.origin)
            for reply in _EMPTY_REPLIES:
                service = Service.parse(self._free_name(request), request.origin, reply)
                if await self._is_accepted(service, play):
                    self._declare(service)
                    learned.undeclared.pop(request.origin, None)
                    learned.refused_hosts.discard(host_of(request))
                    return True
        return False

    async def _is_accepted(self, service: Service, play: Play) -> bool:
        simulation, learned = self._simulation, self.subject.learned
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

    def _declare(self, service: Service) -> None:
        self._simulation.set_up(*_declaration(service))
        self._hosts.services.append(service)

    def _free_name(self, request: Undeclared) -> str:
        taken = self._simulation.provider.services.declared
        names = (request.name, *(f"{request.name}-{n}" for n in range(2, len(taken) + 3)))
        return next(name for name in names if name not in taken)


def _declaration(service: Service) -> tuple[Any, MethodCall]:
    call = MethodCall("service", (service.name, service.url), {"reply": service.reply})
    return lambda run: run.provider.services.declare(service), call


def _may_be_a_service(request: Undeclared) -> bool:
    host = host_of(request)
    return not (download_from(host, request) or is_telemetry(host, request))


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
