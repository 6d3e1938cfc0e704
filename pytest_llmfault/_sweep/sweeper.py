"""Reruns one test with each fault at each of its requests."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from pytest_llmfault import _wire, faults
from pytest_llmfault._model import faults as effects
from pytest_llmfault._model.catalogue import is_selected, plain_faults, selectors
from pytest_llmfault._model.events import Record, Site
from pytest_llmfault._model.faults import Fault, has_trait
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.targets import Target
from pytest_llmfault._provider import Provider
from pytest_llmfault._reports.findings import explain
from pytest_llmfault._sweep.results import CellResult, Problem, SweepResult
from pytest_llmfault._sweep.runner import Cell, Memory, Rerunnable, Runner, Unsweepable
from pytest_llmfault._sweep.stacks import Stacks
from pytest_llmfault._sweep.tracing import Tracer
from pytest_llmfault._sweep.verdicts import Judge, Rerun

# The work grows with the square of a test's requests.
MAX_REQUESTS_PER_SITE = 20
# This is longer than a first backoff, and short enough for the SDKs to honour.
_RETRY_AFTER = 30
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
        faults.rate_limit(retry_after=_RETRY_AFTER)
        if has_trait(fault, "counts_requests")
        else fault
        for fault in plain_faults()
        if isinstance(fault.effect, _PROVIDER_FAILURES)
    ]
    for name in selectors(name for name in names if name != "all"):
        if not any(is_selected(fault, (name,)) for fault in every):
            raise ValueError(f"{name!r} cannot be swept: inject it with the llm_faults marker.")
    return [fault for fault in every if "all" in names or is_selected(fault, tuple(names))]


def prepare_rerun(provider: Provider, stacks: Stacks, cell: Cell | None) -> Tracer:
    numbers = itertools.count(1)  # Requests to services are not heard of, and are not swept.
    tracer = Tracer(stacks.own, provider.journal)

    def on_request(request: Request) -> None:
        stacks.note_request()
        tracer.note_request()
        # The fault is added just in time, so that it shadows none of the test's own scripts.
        if cell and next(numbers) == cell.request:
            provider.schedule.add_script([cell.fault], Target(), drawn=True)

    provider.on_request = on_request
    return tracer


Observer = Callable[[Cell, Record, dict[Problem, Finding]], None]


class Sweeper:
    """Sweeps each test by itself, since any value may make another test fare differently."""

    def __init__(
        self, chosen: Sequence[Fault], judge_for: Callable[[Rerun], Judge], *, skips_alike: bool
    ) -> None:
        self._faults = chosen
        self._judge_for = judge_for
        self._skips_alike = skips_alike
        self._memory = Memory()

    def sweep(self, name: str, test: Rerunnable, observer: Observer | None) -> SweepResult:
        runner = Runner(test, self._memory, self._judge_for)
        try:
            control = runner.find_control()
            runner.require_repeatable()
        except Unsweepable as error:
            return SweepResult(test=name, shortfall=error.reason, failed_at=error.line)
        requests, shortfall = _requests_to_break(control.record)
        faults = {number: self._faults_for(control, number) for number in requests}
        total = 2 * sum(map(len, faults.values()))
        inferred: dict[Cell, Cell] = {}  # Each has the result of another cell, which was run.
        if requests and not total:
            shortfall = "none of the chosen faults applies to its requests"
        try:
            runner.play(partial(self._play, runner, faults, inferred))
            alike = len(inferred)
        except Unsweepable as error:
            shortfall, alike = f"it stopped after {len(runner.results)} of {total} runs", 0
            shortfall += f", because {error.reason}"
        return SweepResult(
            test=name,
            runs=tuple(_results(runner, faults, inferred, observer)),
            shortfall=shortfall,
            hosts=tuple(sorted(runner.hosts)),
            alike=alike,
            is_cut_short=runner.is_cut_short,
        )

    def _play(
        self, runner: Runner, faults: Mapping[int, Sequence[Fault]], inferred: dict[Cell, Cell]
    ) -> None:
        inferred.clear()  # The runner may be starting the test again.
        for cell in _cells(faults):
            if cell in inferred:
                continue
            rerun = runner.run(cell)
            # If no request follows the faulted one, a fault that lasts would play out the same.
            is_last_request = rerun is not None and len(rerun.record.attempts) == cell.request
            if self._skips_alike and is_last_request and cell.fault.times is not None:
                inferred[_lasting(cell)] = cell
        runner.check_health()

    def _faults_for(self, control: Rerun, number: int) -> list[Fault]:
        request = control.record.attempts[number - 1].request
        return [fault for fault in self._faults if _wire.why_inapplicable(request, fault) is None]


def _requests_to_break(control: Record) -> tuple[list[int], str]:
    """The healthy requests. A test of a recorded error has none, and that error is replaced."""
    numbered = list(enumerate(control.attempts, 1))
    chosen = [(number, each) for number, each in numbered if each.fault is None]
    chosen = chosen or [(n, each) for n, each in numbered if each.source and not each.sdk_retry]
    if not chosen:
        return [], "it injects a fault into each of its requests already"
    seen: Counter[Site | None] = Counter()
    numbers = []
    for number, attempt in chosen:
        seen[attempt.site] += 1
        if seen[attempt.site] <= MAX_REQUESTS_PER_SITE:
            numbers.append(number)
    if len(numbers) < len(chosen):
        return numbers, f"only the first {MAX_REQUESTS_PER_SITE} requests of a line are swept"
    return numbers, ""


def _cells(faults: Mapping[int, Sequence[Fault]]) -> Iterator[Cell]:
    for number, each in faults.items():
        for fault in each:
            yield Cell(number, fault)
            yield _lasting(Cell(number, fault))


def _lasting(cell: Cell) -> Cell:
    return Cell(cell.request, replace(cell.fault, times=None))


def _results(
    runner: Runner,
    faults: Mapping[int, Sequence[Fault]],
    inferred: Mapping[Cell, Cell],
    observer: Observer | None,
) -> Iterator[CellResult]:
    explained = set()
    for cell in _cells(faults):
        played = cell if cell in runner.results else inferred.get(cell)
        if played not in runner.results:
            continue
        site, verdict = runner.results[played]
        problems = []
        for problem, breach in verdict.found.items():
            if played == cell and not problem.is_warning:
                if problem.case not in explained:
                    problem = replace(problem, text=explain([breach], verdict.record))
                explained.add(problem.case)
            problems.append(problem)
        if observer and played == cell:
            observer(cell, verdict.record, verdict.found)
        yield CellResult(
            site=site,
            request=cell.request,
            fault=cell.fault.kind,
            for_good=cell.fault.times is None,
            outcome=verdict.outcome,
            problems=tuple(problems),
            reason=verdict.reason,
            is_inferred=played != cell,
        )
