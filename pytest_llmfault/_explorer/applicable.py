"""Describes a model that a call has asked, with the faults that can apply at each of its stages."""

from collections.abc import Iterator
from dataclasses import replace

from pytest_llmfault import _wire, faults
from pytest_llmfault._analysis.attempts import REQUEST_TIMEOUT
from pytest_llmfault._model.catalogue import KINDS, plain_faults
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.faults import Fault, StreamBreak
from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.profiles import Endpoint, stages_among

# For these the SDK raises nothing, and leaves the application to read the event.
_SILENT = (faults.stream_error(shape="flat"), faults.stream_error(shape="failed"))


def endpoint_for(target: str, healthy: list[Attempt], failed: list[Attempt]) -> Endpoint:
    stages = stages_among(healthy, target)
    return Endpoint(
        target=target,
        stages=tuple(replace(each, faults=tuple(_applicable(each.request))) for each in stages),
        setup=(),
        attempts=len(failed),
        sdk_attempts=1 + max(attempt.sdk_retry for attempt in failed),
    )


def _applicable(request: Request) -> Iterator[Fault]:
    silent = _SILENT if request.stream else ()
    # A proxy's 520 finds the applications that list the statuses they know.
    for fault in (*plain_faults(), REQUEST_TIMEOUT, faults.http(520), *silent):
        if fault.severity and _wire.why_inapplicable(request, fault) is None:
            yield fault
            if request.stream and isinstance(fault.effect, StreamBreak) and fault not in _SILENT:
                yield KINDS[fault.kind](after=0)
