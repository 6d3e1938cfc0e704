"""One attempt on a service. Unlike a model, a service does work that a fault cannot undo."""

from collections.abc import Generator
from typing import Any

from pytest_llmfault._model.errors import Crashed
from pytest_llmfault._model.faults import Crash, Fault
from pytest_llmfault._model.responses import Response
from pytest_llmfault._model.services import ServiceRequest
from pytest_llmfault._provider.exchange import Exchange
from pytest_llmfault._provider.healthy import Fetch
from pytest_llmfault._provider.services import Services
from pytest_llmfault._safety import secrets
from pytest_llmfault._wire import services as wire

__tracebackhide__ = True


class ServiceExchange(Exchange):
    def __init__(self, services: Services, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._services = services

    def _opening(self) -> tuple[float, Fault | None]:
        # A slow service has done the work by the time that the client gives up.
        fault = self._attempt.fault
        return (0 if fault else self._admission.latency), fault

    def _respond(self, fault: Fault | None) -> Generator[Fetch, None, Response]:
        assert isinstance(self._request, ServiceRequest)
        secrets.note_url(self._request.url)
        healthy = None
        if fault is None or wire.reaches_service(fault):
            healthy, source = yield from self._services.answer(self._request, self._fetch)
            self._write(source=source, did_work=(healthy.status or 500) < 300)
            if fault is None:
                return healthy
        if isinstance(fault.effect, Crash):
            raise Crashed(f"{fault!r} at request {self._attempt.number}")
        return wire.apply(fault, healthy)
