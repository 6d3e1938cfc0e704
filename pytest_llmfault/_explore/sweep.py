"""Reruns one test with each fault at each of its requests."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from pytest_llmfault import _wire, faults
from pytest_llmfault._checks.rules import Breach
from pytest_llmfault._explore.sweep_results import Problem, Run, Swept
from pytest_llmfault._explore.sweep_stacks import Stacks
from pytest_llmfault._explore.sweep_verdicts import Judge, Rerun, Verdict, summary_of
from pytest_llmfault._model import faults as effects
from pytest_llmfault._model.catalogue import is_selected, plain_faults, selectors
from pytest_llmfault._model.events import Record, Site
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.targets import Target
from pytest_llmfault._provider import Provider

# The work grows with the square of a test's requests.
MAX_REQUESTS_PER_SITE = 20
# Longer than a first backoff, and short enough for the SDKs to honour.
_RETRY_AFTER = 30
_COOL_DOWN = 3600
# A half-open breaker may need several successes before it closes.
_PROBES = 3
_PROVIDER_FAILURES = (
    effects.ErrorStatus,
    effects.NoResponse,
    effects.BadBody,
    effects.Trickle,
    effects.StreamBreak,
    effects.ReplyEdit,
)


def chosen_faults(names: Sequence[str]) -> list[Fault]:
    """The faults that `names` select: kinds, severities, `resend` values or "all"."""
    every = [
        faults.rate_limit(retry_after=_RETRY_AFTER) if fault.kind == "rate_limit" else fault
        for fault in plain_faults()
        if isinstance(fault.effect, _PROVIDER_FAILURES)
    ]
    for name in selectors(name for name in names if name != "all"):
        if not any(is_selected(fault, (name,)) for fault in every):
            raise ValueError(f"{name!r} cannot be swept: inject it with the llm_faults marker.")
    return [fault for fault in every if "all" in names or is_selected(fault, tuple(names))]


class Cell(NamedTuple):
    request: int  # from 1
    fault: Fault

    def __str__(self) -> str:
        lasting = " for good" if self.fault.times is None else ""
        return f"{self.fault.kind}{lasting} at request {self.request}"


class Observed(NamedTuple):
    """A faulted run in full, of which a `Run` keeps only the gist."""

    cell: Cell
    record: Record
    found: dict[Problem, Breach]


def arm(provider: Provider, stacks: Stacks, cell: Cell | None) -> None:
    def on_request(_: Request) -> None:
        stacks.note_request()
        # Added just in time, so that it shadows none of the test's own scripts.
        if cell and len(provider.journal.attempts) + 1 == cell.request:
            provider.schedule.add_script([cell.fault], Target(), drawn=True)

    provider.on_request = on_request


class Subject(Protocol):
    """A test that can be run again."""

    def rerun(self, cell: Cell | None, *, delay: float) -> Rerun:
        """Runs it with fresh fixtures, after `delay` simulated seconds."""

    def rebuild_more(self) -> bool:
        """From now on, rebuilds the next wider fixtures too. False if there are none."""


class Sweeper:
    """Sweeps tests in turn.

    A healthy rerun comes before each faulted one. So what a fault left behind, such as an open
    breaker, is seen and cleared before it can decide the next verdict.
    """

    def __init__(self, chosen: Sequence[Fault], ignore: Collection[str]) -> None:
        self._faults = chosen
        self._ignore = ignore
        self._delay: float = 0
        # When the latest faulted run ended: what it left behind may be stamped with that time.
        self._horizon: float = 0

    def sweep(
        self,
        name: str,
        test: Subject,
        progress: Callable[[int, int], None],
        observer: Callable[[Observed], None] | None,
    ) -> Swept:
        self._delay = 0
        control = self._control(test)
        if isinstance(control, str):
            return Swept(test=name, shortfall=control)
        judge = Judge(control, self._ignore)
        cells, shortfall = self._cells(control)
        runs: list[Run] = []
        for index, cell in enumerate(cells):
            progress(index, len(cells))
            rerun = test.rerun(cell, delay=self._delay)
            self._horizon = rerun.record.now
            run, observed = _run_of(cell, rerun, control, judge)
            runs.append(run)
            if observer:
                observer(observed)
            recovered = self._recover(test, lambda other: _is_like(other, control))
            if not recovered and index + 1 < len(cells):
                shortfall = (
                    f"stopped after {index + 1} of {len(cells)} runs: {cell} left state behind "
                    "that changes the test's healthy run. Build that state in a fixture."
                )
                break
        return Swept(test=name, runs=tuple(runs), shortfall=shortfall)

    def _control(self, test: Subject) -> Rerun | str:
        """A healthy rerun that can be repeated, or why there is none."""
        tried: list[Rerun] = []

        def is_sound(rerun: Rerun) -> bool:
            tried.append(rerun)
            return rerun.passed and bool(rerun.record.attempts)

        if not self._recover(test, is_sound):
            if errors := [*tried[0].harness_errors, *tried[0].raised]:
                return f"it fails when rerun offline without a fault: {summary_of(errors[0])}"
            return "it sends no request when rerun. Is the reply cached at module level?"
        control = tried[-1]
        while not _is_like(test.rerun(None, delay=self._delay), control):
            if not test.rebuild_more():
                return "two reruns without a fault differ. Does state outlive its fixtures?"
        return control

    def _recover(self, test: Subject, is_healthy: Callable[[Rerun], bool]) -> bool:
        """Lets time pass, and then rebuilds more, until a rerun without a fault is healthy."""
        if is_healthy(test.rerun(None, delay=self._delay)):
            return True
        later = self._horizon + _COOL_DOWN
        for _ in range(_PROBES):
            test.rerun(None, delay=later)
        # Each rerun's wall time starts afresh, so a cool-down that no success ends stays in force.
        for delay in (0, later):
            if is_healthy(test.rerun(None, delay=delay)):
                self._delay = delay
                return True
        self._delay = 0
        while test.rebuild_more():
            if is_healthy(test.rerun(None, delay=0)):
                return True
        return False

    def _cells(self, control: Rerun) -> tuple[list[Cell], str]:
        seen: Counter[Site | None] = Counter()
        cells: list[Cell] = []
        for attempt in control.record.attempts:
            if attempt.fault is None:
                seen[attempt.site] += 1
                if seen[attempt.site] <= MAX_REQUESTS_PER_SITE:
                    cells += self._cells_at(attempt.number, attempt.request)
        if not seen:
            return [], "all of its requests fail already, so there is no healthy one to break"
        if not cells:
            return [], "none of the chosen faults applies to its requests"
        if max(seen.values()) > MAX_REQUESTS_PER_SITE:
            return cells, f"only the first {MAX_REQUESTS_PER_SITE} requests of a line are swept"
        return cells, ""

    def _cells_at(self, number: int, request: Request) -> Iterator[Cell]:
        for fault in self._faults:
            if _wire.why_inapplicable(request, fault) is None:
                yield Cell(number, fault)
                yield Cell(number, replace(fault, times=None))


def _is_like(rerun: Rerun, control: Rerun) -> bool:
    return rerun.passed and rerun.traffic == control.traffic


def _run_of(cell: Cell, rerun: Rerun, control: Rerun, judge: Judge) -> tuple[Run, Observed]:
    hit = [a for a in rerun.record.attempts[cell.request - 1 :] if a.fault == cell.fault]
    verdict = judge(rerun) if hit else Verdict("not judged", {}, "the request was not sent again")
    run = Run(
        site=rerun.place((hit or control.record.attempts[cell.request - 1 :])[0].site),
        request=cell.request,
        fault=cell.fault.kind,
        for_good=cell.fault.times is None,
        outcome=verdict.outcome,
        problems=tuple(verdict.found),
        reason=verdict.reason,
    )
    return run, Observed(cell, rerun.record, verdict.found)
