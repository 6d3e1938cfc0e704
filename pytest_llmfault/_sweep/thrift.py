"""Sweeps one test with only the faults that are new to its paths through the application."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from pytest_llmfault import faults
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._sweep.ledger import Ledger
from pytest_llmfault._sweep.paths import RequestPath, route_of
from pytest_llmfault._sweep.runner import Cell, Runner
from pytest_llmfault._sweep.verdicts import Rerun

_PROBE = faults.server_error(times=None)


class Thrift:
    def __init__(self, runner: Runner, ledger: Ledger) -> None:
        self.inferred: dict[Cell, Cell] = {}  # Each cell has the result of another, which was run.
        self._runner, self._ledger = runner, ledger
        # If the test has to start again, these are its to run, whatever the ledger says by then.
        self._taken: set[Cell] = set()

    def sweep(self, chosen: Mapping[int, Sequence[Fault]]) -> None:
        self.inferred.clear()
        self._has_begun = False
        self._absorbed: dict[int, Cell] = {}
        control, probes = self._runner.control, dict[Hashable, tuple[int, Rerun | None]]()
        for number, applicable in chosen.items():
            attempt = control.record.attempts[number - 1]
            route = route_of(attempt, control)
            if route not in probes:
                probes[route] = number, self._runner.run(Cell(number, _PROBE))
            probed, probe = probes[route]
            path = RequestPath(number, control, probed, probe, self._ledger)
            for group in path.groups(applicable):
                self._try(number, group, path, probe if probed == number else None)
        # After a mere probe, the next test's control serves as the check.
        if self._has_begun:
            self._runner.check_health()

    def _try(self, number: int, group: list[Fault], path: RequestPath, probe: Rerun | None) -> None:
        fault = next((each for each in group if each.kind == _PROBE.kind), group[0])
        once, lasting = Cell(number, fault), Cell(number, replace(fault, times=None))
        if self._taken.isdisjoint((once, lasting)):
            new = [cell for cell in (once, lasting) if path.is_new(cell.fault)]
            if not new or not path.claim(fault):
                return
            self._taken.update(new)
        if not self._has_begun:
            self._has_begun = True
            self._runner.check_health(is_last=False)
        rerun = probe if lasting.fault == _PROBE else None
        if lasting in self._taken:
            rerun = rerun or self._runner.run(lasting)
            path.note(lasting.fault, rerun, is_finding=self._is_finding(lasting))
        if once in self._taken:
            self._try_once(once, lasting, rerun, path)
        for other in group:
            for cell in once, lasting:
                twin = Cell(number, replace(other, times=cell.fault.times))
                self.inferred.setdefault(twin, self.inferred.get(cell, cell))

    def _try_once(self, once: Cell, lasting: Cell, rerun: Rerun | None, path: RequestPath) -> None:
        """The run in which the fault lasted may have shown what a single one does."""
        later = rerun.record.attempts[once.request :] if rerun else None
        if later == ():
            self.inferred[once] = lasting
            path.note(once.fault, rerun, is_finding=self._is_finding(lasting))
            return
        results = self._runner.results
        is_for_the_sdk = bool(later and later[0].sdk_retry) and not results[lasting][1].found
        if is_for_the_sdk and once.request in self._absorbed:
            # The SDK resends the request, so the application never learns which fault it was.
            self.inferred[once] = self._absorbed[once.request]
            path.note_end(once.fault, 0, for_all=True)
            return
        rerun = self._runner.run(once)
        path.note(once.fault, rerun, is_finding=self._is_finding(once))
        verdict = results[once][1]
        if is_for_the_sdk and verdict.outcome == "survived" and not verdict.found:
            self._absorbed[once.request] = once

    def _is_finding(self, cell: Cell) -> bool:
        return self._runner.results[cell][1].outcome == "finding"
