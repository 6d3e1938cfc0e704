"""Infers a circuit breaker's state from traffic.

Much of what a correct breaker does is its own choice, such as whether a 401 counts. So every
state that it could be in is kept, and the traffic rules states out. It is broken once none is left.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import Moment
from pytest_llmfault._analysis.breakers import BreakerEvent, Passed, Refused, Settled


class Probe(NamedTuple):
    attempt: int
    started: float


class State(NamedTuple):
    mode: Literal["closed", "open", "half-open"]
    in_a_row: int = 0  # closed: failures in a row. Otherwise: successes towards closing
    # In an open state, what failed. A state that probes closed has "probes" until a new success.
    reason: Literal["", "threshold", "probe", "later probe", "probes"] = ""
    # The breaker opened between these two: a request's failure, and the application's next move.
    earliest: Moment = Moment(0, 0)
    latest: Moment = Moment(0, 0)
    blames_caller: bool = False  # the breaker counted an error of the caller's
    out: tuple[Probe, ...] = ()  # kept only if their number is limited


CLOSED = State("closed")


@dataclass
class Inference:
    """What the traffic showed, up to the first event that no state explains."""

    fail_max: int
    earliest_reset: float  # The reset timeout lies between these two.
    latest_reset: float
    success_threshold: int
    probes: int | None
    analysis: Analysis

    states: set[State] = field(default_factory=lambda: {CLOSED})
    clauses: set[str] = field(default_factory=set)
    contradiction: Passed | Refused | None = None
    streak: list[Settled] = field(default_factory=list)  # outcomes since the count was surely zero
    blamed: list[Settled] = field(default_factory=list)
    refusals: list[Refused] = field(default_factory=list)
    refused_since_failure: bool = False
    # The orders at which the breaker stopped and started being surely closed, in turn. After an
    # odd number of them it may refuse a request.
    _edges: list[float] = field(default_factory=list)
    _changed: float = 0  # The breaker may have opened or closed as late as this order.
    # For each kind of outcome, the moment by which the breaker has heard of it.
    _heard: dict[str, Moment] = field(default_factory=dict)
    _tie: float | None = None

    def observe(self, events: list[BreakerEvent]) -> None:
        for event in events:
            if isinstance(event, Settled):
                self._settle(event)
            elif not (self._pass(event) if isinstance(event, Passed) else self._refuse(event)):
                self.contradiction = event
                return
            self._note_edge(event)

    def may_refuse_before(self, order: float) -> bool:
        """Whether the breaker may not have been closed just before the event at `order`."""
        return bisect_left(self._edges, order) % 2 == 1

    def may_refuse_between(self, since: float, until: float) -> bool:
        passed = bisect_right(self._edges, since)
        return passed % 2 == 1 or bisect_right(self._edges, until) > passed

    def _note_edge(self, event: BreakerEvent) -> None:
        may_refuse = any(state.mode != "closed" for state in self.states)
        if may_refuse == len(self._edges) % 2:
            return
        if not may_refuse:
            self._edges.append(max(event.at.order, self._changed))
        elif self._edges and self._edges[-1] > event.at.order:
            self._edges.pop()
        else:
            self._edges.append(event.at.order)

    def _pass(self, event: Passed) -> bool:
        states = {new for state in self.states for new in self._letting_through(state, event)}
        if not states:
            return False
        if all(state.mode == "open" for state in self.states) and states != self.states:
            self.clauses.add("lets a probe through")
        elif all(state.reason == "probes" and state.in_a_row for state in self.states):
            self.clauses.add("closes")
        self.states = states
        return True

    def _letting_through(self, state: State, event: Passed) -> Iterator[State]:
        if state.mode == "closed" or event.asked_since < state.latest.order:
            yield state  # The request may have passed before the breaker opened.
            if state.mode != "open":
                return
        since = event.at.time - self.earliest_reset + self.analysis.tolerance
        if state.mode == "open":
            if state.earliest.time > since:
                return
            state = State("half-open", state.in_a_row, latest=state.latest)
        if self.probes is None:
            yield state
            return
        # A probe that has been out for a whole reset_timeout may be taken for lost.
        out = [probe for probe in state.out if probe.started > since]
        if len(out) < self.probes:
            yield state._replace(out=(*out, Probe(event.attempt.number, event.at.time)))

    def _refuse(self, event: Refused) -> bool:
        if CLOSED in self.states and len(self.states) == 1:
            return True  # nothing has failed, so the application had another reason
        timeout = self.analysis.at_most(self.latest_reset)
        states = {
            state
            for state in self.states
            if state.mode == "open" and event.at.time <= state.latest.time + timeout
        }
        # With other requests out, the refusal cannot be placed among their outcomes, and a limit on
        # probes or on load may explain it. So it rules nothing out.
        if event.overlapped and states != self.states:
            if all(state.mode != "closed" for state in self.states):
                self.clauses.add("holds calls back during a probe")
                self.refusals.append(event)
            return True
        if not states:
            return False
        self.clauses.add("opens" if all(s.reason == "threshold" for s in states) else "reopens")
        self.refusals.append(event)
        if event.overlapped:
            return True
        if all(state.blames_caller for state in states) and not self.blamed:
            self.blamed = [settled for settled in self.streak if settled.by_caller]
        self.states, self.refused_since_failure = states, True
        return True

    def _settle(self, event: Settled) -> None:
        is_late = event.asked_since < self._changed
        states = set()
        for state in self.states:
            rest = state._replace(
                out=tuple(p for p in state.out if p.attempt != event.first.number)
            )
            for new in self._after(rest, event, is_late):
                states.add(new)
                if new.mode != state.mode:
                    self._changed = max(self._changed, event.latest.order)
        self.states = states
        self._allow_any_order(event)
        self.states = _merged(self.states)
        self.refused_since_failure = False
        if self.states == {CLOSED}:
            self.streak = []
        else:
            self.streak.append(event)

    def _allow_any_order(self, event: Settled) -> None:
        """Outcomes that come together may reach the breaker in any order."""
        for tally, heard in self._heard.items():
            if tally != event.tally and heard.order > event.at.order:
                self._tie = max(heard.time, self._tie or 0)
        self._heard[event.tally] = max(event.latest, self._heard.get(event.tally, event.latest))
        if self._tie is not None and event.at.time <= self._tie:
            latest = max(self._heard.values())
            self.states |= {State("closed", failures) for failures in range(self.fail_max)}
            self.states.add(State("open", 0, "threshold", event.at, latest))
            self._changed = max(self._changed, latest.order)

    def _after(self, state: State, event: Settled, is_late: bool) -> Iterator[State]:
        """`is_late` says that the request may have passed before the breaker last changed.

        Such an outcome may be ignored, be counted like any other, or be taken for a probe's.
        """
        may_succeed, may_fail = event.tally != "failure", event.tally != "success"
        if is_late or event.tally == "either":
            yield state
        if state.mode == "open":
            yield state
            if may_succeed:
                yield CLOSED
                yield state._replace(in_a_row=min(state.in_a_row + 1, self.success_threshold - 1))
            if may_fail:  # It may restart the timer.
                yield state._replace(in_a_row=0, latest=max(state.latest, event.latest))
            return
        if may_succeed:
            yield self._after_success(state)
        if may_fail:
            failed = self._after_failure(state, event)
            yield failed._replace(blames_caller=failed.blames_caller or event.by_caller)
        if may_fail and is_late:
            yield State("open", 0, "probe", event.at, event.latest)

    def _after_success(self, state: State) -> State:
        if state.mode == "closed":
            return CLOSED
        if state.in_a_row + 1 >= self.success_threshold:
            return State("closed", 0, "probes")
        return state._replace(in_a_row=state.in_a_row + 1)

    def _after_failure(self, state: State, event: Settled) -> State:
        if state.mode == "half-open":
            return State(
                "open", 0, "later probe" if state.in_a_row else "probe", event.at, event.latest
            )
        if state.in_a_row + 1 >= self.fail_max:
            return State("open", 0, "threshold", event.at, event.latest, state.blames_caller)
        return state._replace(in_a_row=state.in_a_row + 1)


def _merged(states: set[State]) -> set[State]:
    """Joins the states that differ only in their times, of which a fleet would leave thousands."""
    joined: dict[State, State] = {}
    for state in states:
        key = state._replace(earliest=CLOSED.earliest, latest=CLOSED.latest)
        other = joined.get(key, state)
        earliest, latest = min(state.earliest, other.earliest), max(state.latest, other.latest)
        joined[key] = state._replace(earliest=earliest, latest=latest)
    return set(joined.values())
