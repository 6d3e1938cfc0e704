"""Makes the reruns of one test, and keeps what one fault left behind from deciding the next."""

import linecache
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from pytest_llmfault._model.events import Attempt, Site
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._provider.sites import Sources
from pytest_llmfault._reports.baseline import code_of
from pytest_llmfault._sweep.verdicts import Judge, Judgement, Rerun, summary_of

_COOL_DOWN = 3600
# A half-open breaker may need several successes before it closes.
_SUCCESSES = 3


class Cell(NamedTuple):
    request: int  # Requests are numbered from 1.
    fault: Fault

    def __str__(self) -> str:
        where = "from request {} on" if self.fault.times is None else "at request {}"
        return f"{self.fault.kind} {where.format(self.request)}"


class Rerunnable(Protocol):
    """A test that can be run again."""

    models: Collection[str]  # Its ordinary run asked these.

    def rerun(self, cell: Cell | None, *, delay: float) -> Rerun:
        """Runs it with fresh fixtures, after `delay` simulated seconds."""

    def rebuild_more(self) -> bool:
        """Rebuilds the next wider fixtures too from now on. Returns False if there are none."""


@dataclass
class Memory:
    """What one test's sweep hands on to the next."""

    # State that the latest faulted run left behind may be stamped with the time of its end.
    last_end: float = 0
    confirmed: set[Hashable] = field(default_factory=set)


@dataclass
class Unsweepable(Exception):
    reason: str
    line: str = ""


class _Spoilt(Exception):
    """An earlier fault has changed what the test does without one."""


class Runner:
    """Faulted runs follow one another until there is a sign that one has left state behind.

    Then the test starts again, with a healthy run after each faulted one to clear that state.
    """

    control: Rerun

    def __init__(
        self, test: Rerunnable, memory: Memory, judge_for: Callable[[Rerun], Judge]
    ) -> None:
        self.results: dict[Cell, tuple[Site, Judgement]] = {}
        self.hosts: set[str] = set()
        self.is_cut_short = False
        self._test, self._memory, self._judge_for = test, memory, judge_for
        self._delay: float = 0
        self._is_careful = False
        self._unchecked: Cell | None = None  # No healthy run has followed this one yet.

    def find_control(self) -> Rerun:
        tried: list[Rerun] = []

        def is_as_usual(rerun: Rerun) -> bool:
            tried.append(rerun)
            models = {attempt.model for attempt in rerun.record.attempts}
            return rerun.passed and models == set(self._test.models)

        self._recover(is_as_usual)
        if not (tried[-1].passed and tried[-1].record.attempts):
            raise _why_unsound(tried[0])
        self.control = tried[-1]
        self.hosts.update(self.control.record.reached_hosts)
        self._judge = self._judge_for(self.control)
        return self.control

    def require_repeatable(self) -> None:
        while not self._is_healthy(self._test.rerun(None, delay=self._delay)):
            if not self._test.rebuild_more():
                raise Unsweepable(
                    "two reruns without a fault differ. Does state outlive its fixtures?"
                )

    def play(self, sweep: Callable[[], None]) -> None:
        try:
            sweep()
        except _Spoilt as spoilt:
            is_last = spoilt.args[0]
            if not self._recover(self._is_healthy):
                if is_last:
                    return
                raise self._left_state() from None
            self._is_careful, self._unchecked = True, None
            self.results.clear()
            sweep()
            if self._unchecked:
                self._recover(self._is_healthy)

    def run(self, cell: Cell) -> Rerun | None:
        """Enters the cell's result. Returns None if the fault could not be judged."""
        if self._is_careful:
            self.check_health(is_last=False)
        rerun = self._test.rerun(cell, delay=self._delay)
        self._memory.last_end = rerun.record.now
        self.hosts.update(rerun.record.reached_hosts)
        attempts, usual = rerun.record.attempts, self.control.record.attempts
        if self._unchecked and _way(attempts[: cell.request]) != _way(usual[: cell.request]):
            raise _Spoilt(False)
        hit = [each for each in attempts[cell.request - 1 :] if each.fault == cell.fault]
        if hit:
            verdict = self._judge(rerun)
        else:
            verdict = Judgement("not judged", {}, rerun.record, "the request was not sent again")
        bugs = {problem.bug for problem in verdict.found}
        if self._unchecked and not bugs <= self._memory.confirmed:
            # A finding counts only once this fault alone has shown it.
            self.check_health(is_last=False)
            return self.run(cell)
        self._memory.confirmed |= bugs
        self._unchecked = cell
        self.results[cell] = rerun.place((hit or usual[cell.request - 1 :])[0].site), verdict
        return rerun if hit and verdict.outcome != "not judged" else None

    def check_health(self, *, is_last: bool = True) -> None:
        if self._unchecked is None or (self._is_careful and is_last):
            return
        if self._is_careful:
            if not self._recover(self._is_healthy):
                raise self._left_state()
        elif not self._is_healthy(self._test.rerun(None, delay=self._delay)):
            raise _Spoilt(is_last)
        self._unchecked = None

    def _left_state(self) -> Unsweepable:
        self.is_cut_short = True
        return Unsweepable(
            f"{self._unchecked} left state behind that changes the test's healthy run. "
            "Build that state in a fixture."
        )

    def _is_healthy(self, rerun: Rerun) -> bool:
        is_alike = rerun.passed and rerun.traffic == self.control.traffic
        if is_alike:
            self._judge.compare_controls(rerun)
        return is_alike

    def _recover(self, is_healthy: Callable[[Rerun], bool]) -> bool:
        """Lets time pass, and then rebuilds more, until a rerun without a fault is healthy."""
        test = self._test
        if is_healthy(test.rerun(None, delay=self._delay)):
            return True
        later = self._memory.last_end + _COOL_DOWN
        for _ in range(_SUCCESSES):
            test.rerun(None, delay=later)
        # Each rerun's clock starts at zero. So a cool-down that no success ends needs the delay
        # in every later rerun too.
        for delay in (0, later):
            if is_healthy(test.rerun(None, delay=delay)):
                self._delay = delay
                return True
        self._delay = 0
        while test.rebuild_more():
            if is_healthy(test.rerun(None, delay=0)):
                return True
        return False


def _way(attempts: Collection[Attempt]) -> list[Hashable]:
    return [(attempt.site, attempt.provider, attempt.model) for attempt in attempts]


def _why_unsound(rerun: Rerun) -> Unsweepable:
    errors = [*rerun.harness_errors, *rerun.raised]
    if not errors:
        return Unsweepable("it sends no request when rerun. Is the reply cached at module level?")
    reason = f"it fails when rerun offline without a fault: {summary_of(errors[0])}"
    sites = map(Sources(str(rerun.stacks.own.root)).raised_at, errors)
    sent = (attempt.site for attempt in reversed(rerun.record.attempts))
    if site := next(filter(None, (*sites, *sent)), None):
        code = code_of(linecache.getline(site.file, site.line))
        return Unsweepable(reason, f"{rerun.place(site).file}:{site.line}: {code}")
    return Unsweepable(reason)
