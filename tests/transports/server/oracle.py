"""Sends one request in process and through the socket, and notes what the SDK saw each time."""

import re
from dataclasses import dataclass, field

from pytest_llmfault import LLMFault, faults
from pytest_llmfault._analysis.attempts import fault_met
from pytest_llmfault._model.catalogue import plain_faults

SHORT, LONG = 0.5, 60
SILENCES = [faults.hang(), faults.connect_timeout(), faults.stream_stall(), faults.latency(30)]
VARIANTS = [
    faults.latency(0.02),
    faults.trickle(0.02),
    faults.rate_limit(retry_after=7),
    faults.stream_cut(after=0),
    faults.stream_cut(after=3),
    faults.stream_error(after=0),
    faults.stream_error(shape="flat"),
    faults.stream_error(shape="failed"),
    faults.stream_truncated(after=0),
    faults.http(409, body="Je suis une théière", headers={"x-tea": "yes"}),
    faults.http(520, body=b""),
]
# No socket carries a crash, and the usual trickle lasts ten minutes.
_LEFT_OUT = {"crash", "trickle"}
FAULTS = list(
    {
        repr(fault): fault
        for fault in (*plain_faults(), *SILENCES, *VARIANTS)
        if fault.kind not in _LEFT_OUT or fault in VARIANTS
    }.values()
)
_FRAMING = {"content-length", "transfer-encoding"}
_TIMES = re.compile(r"\b\d{10}\b|\d{4}-\d\d-\d\dT[\d:.]+Z")


@dataclass
class Seen:
    exception: type | None = None
    message: str = ""
    status: int | None = None
    headers: dict = field(default_factory=dict)
    delivered: list = field(default_factory=list)  # a stream's events, or the one result
    history: list = field(default_factory=list)


def steady(value):
    """Without the time of day."""
    return _TIMES.sub("TIME", str(value))


def observe(ask, fault, *, served):
    """`ask(url, timeout, delivered)` makes the request. A url of None is the provider's own."""
    seen, timeout = Seen(), SHORT if fault in SILENCES else LONG
    with LLMFault() as llmfault:
        llmfault.inject(fault)
        if served:
            with llmfault.serve() as server:
                call = llmfault.run(ask, server.url, timeout, seen.delivered)
        else:
            call = llmfault.run(ask, None, timeout, seen.delivered)
        attempts = llmfault.history.attempts
    assert {each.host.startswith("127.0.0.1:") for each in attempts} == {served}
    seen.history = [(each.provider, each.api, fault_met(each), each.status) for each in attempts]
    seen.delivered = [steady(each) for each in seen.delivered]
    if call.error is not None:
        seen.exception = type(call.error)
        if (response := getattr(call.error, "response", None)) is not None:
            seen.message = steady((call.error, getattr(call.error, "body", None)))
            seen.status = getattr(response, "status_code", None) or response.status
            headers = {name.lower(): value for name, value in response.headers.items()}
            seen.headers = {name: steady(headers[name]) for name in headers.keys() - _FRAMING}
    return seen
