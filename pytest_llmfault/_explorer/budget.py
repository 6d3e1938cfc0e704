"""How far a search may go, and what it had to leave out."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from pytest_llmfault._analysis.wording import count, seconds
from pytest_llmfault._clock import real_monotonic
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.scenarios import Scenario, prompts_of
from pytest_llmfault._subjects.subject import Conditions
from pytest_llmfault._workspace import received_interrupt

# The default bound counts simulated requests, so that the same search stops at the same place.
MOST_REQUESTS = 50_000
# The requests of a call this wide mostly repeat one another, and more of them would tell little.
_WIDE_CALL, _MOST_REQUESTS_IF_WIDE = 100, 15_000
# A scenario of several calls is left out if it would send more than this with no fault.
MOST_REQUESTS_OF_A_SCENARIO = 2000
# An audit also bounds the work of the program itself, counted in calls of functions. This much
# takes about half a minute of one core.
MOST_WORK = 40_000_000
_WORK_OF_A_REQUEST = 4000  # for the retries that a fault adds to a healthy call
_FEWEST_CALLS = 20  # However dear a call is, the search may make so many.
_CALLS_IF_CHEAP = 500
_FEWEST_IN_A_SCENARIO = 3  # a call and its epilogue
_SHARE_OF_A_SCENARIO, _SHARE_FOR_SHRINKING = 0.04, 0.1


class SearchStopped(Exception):
    """The budget is spent, or the user has interrupted the search."""


@dataclass(frozen=True)
class Deadline:
    """A budget in real time."""

    seconds: float
    at: float

    @classmethod
    def after(cls, seconds: float) -> "Deadline":
        return cls(seconds, real_monotonic() + seconds)


class Cost(NamedTuple):
    """The work that a program's scenarios take."""

    per_call: int = 0
    per_scenario: int = 0  # for its process, if each has its own


class SearchBudget:
    def __init__(
        self,
        conditions: Conditions,
        deadline: Deadline | None = None,
        *,
        is_bounded: bool = False,
        takes_interrupts: bool = False,
        most_work: float = math.inf,
    ) -> None:
        """Only a caller that will report on a stopped search may have it take interrupts."""
        self._conditions, self._deadline, self._is_bounded = conditions, deadline, is_bounded
        self._takes_interrupts = takes_interrupts
        self._limit_for_shrinking = 0
        self.requests = 0  # that scenarios and controls have sent
        self.cost = Cost()  # It is measured only if the work is bounded.
        self._most_work = most_work
        self.work_left = math.inf  # The survey is not bounded, since a search depends on it.
        self.interrupt: KeyboardInterrupt | None = None  # Ctrl-C or SIGTERM, if either has come
        self._untried: Counter[str] = Counter()  # scenarios, by what they set out to test
        self._unfinished: list[str] = []
        self._cause = ""

    @classmethod
    def for_search(
        cls, conditions: Conditions, deadline: Deadline | None, most_work: float = math.inf
    ) -> "SearchBudget":
        return cls(
            conditions,
            deadline,
            is_bounded=not conditions.exhaustive,
            takes_interrupts=True,
            most_work=most_work,
        )

    @property
    def bounds_work(self) -> bool:
        return self._most_work < math.inf

    @property
    def is_dear(self) -> bool:
        """Whether a call takes so much of the bound on work that each one must be worth it."""
        return self._work_for(1, self._per_call) * _CALLS_IF_CHEAP > self.all_work

    def allow_work(self, share: float) -> None:
        """From now on, scenarios may take this share of the bound."""
        self.work_left = share * self.all_work

    def spend(self, record: Record) -> None:
        """Notes a scenario or a control that has been played."""
        requests = len(record.all_attempts)
        self.requests += requests
        self.work_left -= self._work_for(len(record.calls), requests)

    def work_of(self, scenario: Scenario, more_calls: int = 0) -> int:
        """An estimate, from what a healthy call takes."""
        calls = calls_in(scenario) + more_calls
        return self._work_for(calls, calls * self._per_call)

    @property
    def is_complete(self) -> bool:
        return not self._untried and not self._unfinished

    @property
    def is_interrupted(self) -> bool:
        return self.interrupt is not None

    @property
    def has_stopped(self) -> bool:
        """Whether nothing more may be played, however small."""
        if self._takes_interrupts:
            self.interrupt = self.interrupt or received_interrupt()
        deadline = self._deadline
        return self.is_interrupted or (deadline is not None and real_monotonic() >= deadline.at)

    def most_calls(self, wanted: int) -> int:
        """How many of the wanted calls one scenario may make."""
        if not self._is_bounded:
            return wanted
        by_work = _SHARE_OF_A_SCENARIO * self.all_work / max(self.cost.per_call, 1)
        return int(
            min(
                wanted,
                max(MOST_REQUESTS_OF_A_SCENARIO // self._per_call, 1),
                max(by_work, _FEWEST_IN_A_SCENARIO),
            )
        )

    def affords(self, *scenarios: Scenario) -> bool:
        calls = [calls_in(scenario) for scenario in scenarios]
        if self.has_stopped or any(self.most_calls(wanted) < wanted for wanted in calls):
            return False
        if sum(map(self.work_of, scenarios)) > self.work_left:
            return False
        limit = self._limit_for_shrinking or self._most_requests
        return not self._is_bounded or self.requests + sum(calls) * self._per_call <= limit

    def allow_for_shrinking(self) -> None:
        """A search that has spent its bound must still be able to shrink what it found."""
        self._limit_for_shrinking = self.requests + self._most_requests // 2
        self.work_left = max(self.work_left, _SHARE_FOR_SHRINKING * self.all_work)

    def leave_out(self, what: str) -> None:
        """Notes a scenario that was not tried."""
        self._untried[what] += 1
        self._note_cause()

    def leave_unfinished(self, work: str) -> None:
        self._unfinished.append(work)
        self._note_cause()

    @contextmanager
    def until_stopped(self, work: str = "") -> Iterator[None]:
        """Ends the block if the search is stopped. `work` names what is then not finished."""
        try:
            yield
        except (SearchStopped, KeyboardInterrupt) as stop:
            if isinstance(stop, KeyboardInterrupt):
                if not self._takes_interrupts:
                    raise
                self.interrupt = stop.with_traceback(None)
            if work:
                self.leave_unfinished(work)

    def shortfall(self) -> list[str]:
        """Sentences on why the search is not complete, and what it lacks. Empty if it is."""
        if self.is_complete:
            return []
        lines = [f"The search is not complete, since {self._cause}."]
        if self._unfinished:
            lines.append(f"Not finished: {'; '.join(dict.fromkeys(self._unfinished))}.")
        if self._untried:
            listed = "; ".join(f"{what} ({number})" for what, number in self._untried.items())
            lines.append(f"Not tried: {count(self._untried.total(), 'scenario')}: {listed}.")
        return lines

    @property
    def all_work(self) -> float:
        return max(self._most_work, _FEWEST_CALLS * self._work_for(1, self._per_call))

    def _work_for(self, calls: int, requests: int) -> int:
        retries = max(requests - calls * self._per_call, 0)
        return self.cost.per_scenario + calls * self.cost.per_call + retries * _WORK_OF_A_REQUEST

    @property
    def _most_requests(self) -> int:
        return _MOST_REQUESTS_IF_WIDE if self._per_call > _WIDE_CALL else MOST_REQUESTS

    @property
    def _per_call(self) -> int:
        return max(self._conditions.usual_requests, 1)

    def _note_cause(self) -> None:
        if self.is_interrupted:
            self._cause = "it was interrupted"
        elif self._deadline and self.has_stopped:
            self._cause = f"its budget of {seconds(self._deadline.seconds)} was spent"
        elif self.bounds_work:
            self._cause = (
                "the application's calls have used up the default bound on work. --budget SECONDS "
                "takes the place of that bound"
            )
        else:
            self._cause = (
                f"a healthy call sends {count(self._per_call, 'request')}, and only an exhaustive "
                f"search goes beyond {MOST_REQUESTS_OF_A_SCENARIO:,} in a scenario of several "
                f"calls or {self._most_requests:,} in all"
            )


def calls_in(scenario: Scenario) -> int:
    return sum(len(prompts_of(action)) for action in scenario.actions)
