"""Infers a circuit breaker's state from traffic.

Much of what a correct breaker does is its own choice, such as whether a 401 counts. So every
state that it could be in is kept, and the traffic rules states out. It is broken once none is left.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pytest_llmfault._checks.analysis import Analysis
from pytest_llmfault._checks.analysis.attempts import Moment
from pytest_llmfault._checks.specs.breaker_events import Event, Passed, Refused, Settled


class State(NamedTuple):
    mode: Literal["closed", "open", "half-open"]
    run: int = 0  # closed: failures in a row. half-open: successes in a row
    # What led here. Closed: "probes", until the next success. Open: what failed.
    cause: Literal["", "threshold", "probe", "later probe", "probes"] = ""
    # It opened when a request failed, or as late as the application's next move.
    earliest: Moment = Moment(0, 0)
    latest: Moment = Moment(0, 0)
    blames_caller: bool = False  # it counted an error of the caller's


CLOSED = State("closed")


@dataclass
class Inference:
    """What the traffic showed, up to the first event that no state explains."""

    fail_max: int
    reset_timeout: float
    success_threshold: int
    analysis: Analysis

    states: set[State] = field(default_factory=lambda: {CLOSED})
    clauses: set[str] = field(default_factory=set)
    contradiction: Passed | Refused | None = None
    streak: list[Settled] = field(default_factory=list)  # since it was last surely at rest
    blamed: list[Settled] = field(default_factory=list)
    refusals: list[Refused] = field(default_factory=list)
    # The orders at which it alternately began and ceased to be possibly not closed.
    edges: list[float] = field(default_factory=list)
    refused_since_failure: bool = False
    _in_flight: int = 0
    _tie: float | None = None

    def run(self, events: list[Event]) -> None:
        previous: Settled | None = None
        for event in events:
            if isinstance(event, Settled):
                self._settle(event, previous)
                previous = event
            elif not (self._pass(event) if isinstance(event, Passed) else self._refuse(event)):
                self.contradiction = event
                return
            if any(state.mode != "closed" for state in self.states) != len(self.edges) % 2:
                self.edges.append(event.at.order)

    def _pass(self, event: Passed) -> bool:
        self._in_flight += 1
        states = set()
        for state in self.states:
            if state.mode != "open":
                states.add(state)
                continue
            if event.at.time >= state.earliest.time + self.reset_timeout - self.analysis.tolerance:
                states.add(State("half-open"))
            if event.asked_since < state.latest.order:
                states.add(state)  # it may have been let through before the breaker opened
        if not states:
            return False
        if all(state.mode == "open" for state in self.states) and states != self.states:
            self.clauses.add("lets a probe through")
        elif all(state.cause == "probes" and state.run for state in self.states):
            self.clauses.add("closes")
        self.states = states
        return True

    def _refuse(self, event: Refused) -> bool:
        if CLOSED in self.states and len(self.states) == 1:
            return True  # nothing has failed, so the application had another reason
        # With other requests under way, the refusal cannot be placed among their outcomes.
        if self._in_flight or event.overlapped:
            return True
        timeout = self.analysis.at_most(self.reset_timeout)
        states = {
            state
            for state in self.states
            if state.mode == "open" and event.at.time <= state.latest.time + timeout
        }
        if not states:
            return False
        self.clauses.add("opens" if all(s.cause == "threshold" for s in states) else "reopens")
        if all(state.blames_caller for state in states) and not self.blamed:
            self.blamed = [settled for settled in self.streak if settled.by_caller]
        self.states, self.refused_since_failure = states, True
        self.refusals.append(event)
        return True

    def _settle(self, event: Settled, previous: Settled | None) -> None:
        self._in_flight -= event.was_passed
        self.states = {new for state in self.states for new in self._after(state, event)}
        if (
            previous
            and previous.latest.order > event.at.order
            and previous.verdict != event.verdict
        ):
            self._tie = previous.latest.time
        if self._tie is not None and event.at.time <= self._tie:
            # Outcomes that come together may reach the breaker in any order.
            self.states |= {State("closed", failures) for failures in range(self.fail_max)}
            self.states.add(State("open", 0, "threshold", event.at, event.latest))
        self.refused_since_failure = False
        if self.states == {CLOSED}:
            self.streak = []
        else:
            self.streak.append(event)

    def _after(self, state: State, event: Settled) -> list[State]:
        if state.mode == "open":
            # It was under way when the breaker opened. It may restart the timer, or close it.
            later = state._replace(latest=max(state.latest, event.latest))
            return [later] if event.verdict == "failure" else [later, CLOSED]
        if event.verdict == "success":
            return [self._after_success(state)]
        failed = self._after_failure(state, event)
        if event.verdict == "failure":
            return [failed]
        failed = failed._replace(blames_caller=failed.blames_caller or event.by_caller)
        return [state, failed, self._after_success(state)]

    def _after_success(self, state: State) -> State:
        if state.mode == "closed":
            return CLOSED
        if state.run + 1 >= self.success_threshold:
            return State("closed", 0, "probes")
        return State("half-open", state.run + 1)

    def _after_failure(self, state: State, event: Settled) -> State:
        if state.mode == "half-open":
            return State("open", 0, "later probe" if state.run else "probe", event.at, event.latest)
        if state.run + 1 >= self.fail_max:
            return State("open", 0, "threshold", event.at, event.latest, state.blames_caller)
        return state._replace(run=state.run + 1)
