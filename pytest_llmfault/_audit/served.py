"""The audit through the server, for an application whose HTTP stack cannot be intercepted.

Such a stack keeps real time. So each fault gets one call, and no policy is inferred.
"""

import os
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any
from unittest import mock

from pytest_llmfault import _wire, faults
from pytest_llmfault._analysis.wording import count
from pytest_llmfault._audit import outside, startup
from pytest_llmfault._audit.cases import ranked_cases
from pytest_llmfault._audit.progress import Display
from pytest_llmfault._model.catalogue import plain_faults
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.findings import worst_first
from pytest_llmfault._model.scenarios import Action, Ask, Inject, Outage, Scenario
from pytest_llmfault._provider.outside import Confinement
from pytest_llmfault._reports.findings import WIDTH, Case, explain
from pytest_llmfault._safety.text import plain
from pytest_llmfault._simulation.simulation import MethodCall, Simulation
from pytest_llmfault._specs.verdict import Policy
from pytest_llmfault._transports.server import LOOPBACK, Server, variables
from pytest_llmfault._verify.runner import Runner, finish

CALL_LIMIT = 10  # A call that takes more seconds than this is stopped, and not judged.
_RETRY_AFTER = 2
# A socket cannot turn a connection down after it has read the request, so these are as the others.
_REDUNDANT = (faults.connect_error(), faults.connect_timeout())


class _OutOfTime(BaseException):
    """Not an `Exception`, which the application might catch."""


@dataclass(frozen=True)
class ServedAudit:
    factory: str
    calls: dict[Fault, Record]  # A call that was stopped is missing from its record.
    cases: list[Case]
    notes: list[str]


class Serving:
    """Gives each fork of a simulation a server, always at the same address."""

    def __init__(self, simulation: Simulation) -> None:
        with socket.create_server((LOOPBACK, 0)) as probe:
            self._port = probe.getsockname()[1]
        self.simulation = self.latest = simulation
        simulation.set_up(self._serve, MethodCall("serve", (), {}))
        # A module may read these as it is imported.
        environment = mock.patch.dict(os.environ, variables(f"http://{LOOPBACK}:{self._port}"))
        environment.start()
        simulation.on_stop(environment.stop)

    def _serve(self, fork: Simulation) -> None:
        if fork is not self.simulation:
            server = Server(fork.provider, port=self._port).__enter__()
            fork.on_stop(server.__exit__)
            self.latest = fork


def audit_served(
    serving: Serving,
    make_app: Callable[..., Any],
    factory: str,
    prompt: str,
    ignore: Sequence[str],
    progress: Display,
) -> ServedAudit:
    policy = Policy(ignore=tuple(ignore))
    confinement = serving.simulation.project.confinement
    calls: dict[Fault, Record] = {}
    cases: dict[str, Case] = {}
    with Runner(serving.simulation, make_app) as runner:
        runner.ignore = policy.ignore

        def play(*actions: Action) -> Record:
            try:
                with _time_limit():
                    return finish(runner.play(Scenario((*actions, Ask(prompt))))).record
            except _OutOfTime:
                return replace(serving.latest.provider.record(), calls=())

        try:
            healthy = play()
        except Exception as error:
            raise startup.Unauditable(
                f"The application raised {startup.describe(error)}."
            ) from None
        _require_healthy(healthy, prompt, confinement)
        for fault in _faults_for(healthy):
            progress("Trying every fault", len(calls))
            calls[fault] = play(Outage(fault) if fault.times is None else Inject((fault,)))
            for finding in policy.judge(calls[fault]).findings if calls[fault].calls else ():
                known = cases.get(finding.rule)
                if known is None or worst_first(finding) < worst_first(known.finding):
                    cases[finding.rule] = Case(finding, calls[fault], finding.level == "error")
    ranked = ranked_cases(cases.values())
    notes = outside.refusals([healthy, *calls.values()], confinement)
    return ServedAudit(factory, calls, ranked, notes)


def _require_healthy(record: Record, prompt: str, confinement: Confinement | None) -> None:
    asked = f"With no fault, ask({prompt[:60]!r})"
    if not record.calls:
        problem = f"{asked} took over {CALL_LIMIT} s."
    elif error := record.calls[-1].error:
        problem = f"{asked} raised {startup.describe(error)}."
    elif not record.attempts:
        problem = (
            f"{asked} sent nothing to the server. Its address is in OPENAI_BASE_URL and the like."
        )
    else:
        return
    raise startup.Unauditable(problem, *outside.why_unseen(record, confinement), shows_shape=False)


def _faults_for(healthy: Record) -> list[Fault]:
    lasting = [
        replace(fault, times=None)
        for fault in plain_faults()
        if fault.severity and fault not in _REDUNDANT
        if not any(_wire.why_inapplicable(each.request, fault) for each in healthy.attempts)
    ]
    return [faults.rate_limit(retry_after=_RETRY_AFTER), *lasting]


@contextmanager
def _time_limit() -> Iterator[None]:
    def stop(*_: object) -> None:
        raise _OutOfTime

    earlier = signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, CALL_LIMIT)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


def served_lines(audit: ServedAudit) -> Iterator[str]:
    yield plain(f"== What {audit.factory} does through the server ").ljust(WIDTH, "=")
    yield "One call for each fault, in real time. No policy is inferred."
    yield ""
    for fault, record in audit.calls.items():
        name = fault.kind if fault.times is None else f"Retry-After={fault.retry_after}, once"
        yield plain(f"  {name:<22}{_traffic(record)}; {_ending(record)}")
    for case in audit.cases:
        yield from ("", explain([case.finding], case.record))
    yield from (f"\nNote: {note}" for note in audit.notes)
    errors = sum(case.fails for case in audit.cases)
    tally = f"{count(errors, 'error')} and {count(len(audit.cases) - errors, 'warning')}"
    yield from ("", f"{tally} in {count(len(audit.calls), 'call')}.")


def _traffic(record: Record) -> str:
    pairs = pairwise(record.attempts[:5])
    waits = [
        f"{later.started - (earlier.ended or earlier.started):.1f}" for earlier, later in pairs
    ]
    return count(len(record.attempts), "request") + f" (waits {', '.join(waits)} s)" * bool(waits)


def _ending(record: Record) -> str:
    if not record.calls:
        return f"still going after {CALL_LIMIT} s, so not judged"
    call = record.calls[-1]
    if call.error is not None:
        return f"raises {type(call.error).__name__}"
    if isinstance(call.value, str):
        return f"returns {count(len(call.value), 'character')}"
    return f"returns {type(call.value).__name__}"
