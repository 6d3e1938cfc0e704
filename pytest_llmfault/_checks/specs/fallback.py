"""The `Fallback` spec."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, final, get_args

from pytest_llmfault._checks.analysis import Analysis
from pytest_llmfault._checks.analysis.attempts import (
    Destination,
    Moment,
    end_of,
    fault_met,
    scope_of,
    start_of,
    text_of,
)
from pytest_llmfault._checks.analysis.steps import Leg, Step
from pytest_llmfault._checks.defaults.conduct import NO_TIMEOUT, UNEXPECTED_ERROR
from pytest_llmfault._checks.directed import fallback as directed
from pytest_llmfault._checks.rules import Breach, Rule, describe_failure
from pytest_llmfault._checks.spec import (
    Evidence,
    Excused,
    Lapse,
    Spec,
    as_source,
    check_flag,
    required_target,
    set_field,
    set_triggers,
    triggers,
)
from pytest_llmfault._model.events import Attempt, Call
from pytest_llmfault._model.scenarios import Scenario, Terrain
from pytest_llmfault._model.targets import Target
from pytest_llmfault._model.validation import check_choice

Permanent = Literal["stop", "continue", "either"]

MISSING = Rule(
    "fallback-missing",
    "The application gave up with a target left to try.",
    "Fall back on every error that ends a target's attempts: each SDK has its own classes, and"
    " retry and breaker libraries raise theirs. If this fault is left out on purpose, use on=.",
    follows_from=(UNEXPECTED_ERROR.id, NO_TIMEOUT.id, "breaker-blocks-others"),
)
SKIPPED = Rule(
    "fallback-skipped-target",
    "A target was passed over.",
    "Start each call at the first target. If a breaker keeps it out, add specs.Breaker.",
)
OUT_OF_ORDER = Rule(
    "fallback-out-of-order",
    "Targets were tried in another order.",
    "Try them one at a time, in order. If they race or share the load, use ordered=False.",
)
AFTER_SUCCESS = Rule(
    "fallback-after-success",
    "Another target was asked after one had answered.",
    "Return at the first whole reply. If the targets race, use ordered=False.",
)
AFTER_PERMANENT = Rule(
    "fallback-after-permanent",
    "The application fell back after a permanent fault, which hides it.",
    'Let such errors reach the caller. If falling back is meant, use permanent="either".',
)


@final
@dataclass(frozen=True, repr=False, init=False)
class Fallback(Spec):
    """`targets` are tried in order until one answers.

    The next is required when an "expected" fault, or one in `on`, ends a target's attempts, and
    when a request must change and is not resent. After a permanent fault the application must
    `"stop"`, must `"continue"`, or may do `"either"`. `ordered=False` allows racing.
    """

    targets: tuple[str, ...]
    on: str | Iterable[str] | None = None
    permanent: Permanent = "either"
    ordered: bool = True

    rules = (MISSING, SKIPPED, OUT_OF_ORDER, AFTER_SUCCESS, AFTER_PERMANENT)

    def __init__(
        self,
        *targets: str,
        on: str | Iterable[str] | None = None,
        permanent: Permanent = "either",
        ordered: bool = True,
    ) -> None:
        if len({required_target(target) for target in targets}) < max(2, len(targets)):
            raise ValueError(
                f"Fallback needs two or more different targets, such as 'openai', 'anthropic':"
                f" got {targets!r}."
            )
        check_choice("permanent value", permanent, get_args(Permanent))
        check_flag("ordered", ordered)
        set_field(self, "targets", targets)
        set_field(self, "permanent", permanent)
        set_field(self, "ordered", ordered)
        set_triggers(self, on)

    def __repr__(self) -> str:
        return as_source(self, *self.targets, without=["targets"])

    def named_targets(self) -> Collection[Target]:
        return [Target.parse(target) for target in self.targets]

    def scenarios(self, terrain: Terrain) -> Iterable[Scenario]:
        return directed.scenarios(self, terrain)

    def how_to_exercise(self) -> str:
        return f"No target ever gave out. Try llmfault.outage(target={self.targets[0]!r})."

    def judge(self, analysis: Analysis, excused: Excused) -> Evidence:
        return _Judge(self, analysis, excused).evidence()


class _Judge:
    def __init__(self, spec: Fallback, analysis: Analysis, excused: Excused) -> None:
        self.spec, self.analysis, self.excused = spec, analysis, excused
        self.targets = list(spec.named_targets())
        ranks: dict[tuple[Destination, str], int | None] = {}
        self.rank: dict[Leg, int] = {}
        # For each call and rank, the numbers of the first attempt, and of the last that began
        # a step or took one up again.
        self.first_use: dict[object, int] = {}
        self.last_opening: dict[object, int] = {}
        self.on_topic: dict[int, dict[int, Leg]] = defaultdict(dict)
        for leg in analysis.legs:
            key = leg.destination, leg.first.api
            if key not in ranks:
                ranks[key] = self._rank_of(leg.first)
            if (rank := ranks[key]) is not None:
                self.rank[leg] = rank
                self.first_use.setdefault((scope_of(leg.first), rank), leg.first.number)
                self.on_topic[leg.topic].setdefault(rank, leg)
        for step in analysis.steps:
            resumed = [b for a, b in pairwise(step.legs) if self._was_reworded_between(a, b)]
            for leg in (step.legs[0], *resumed):
                if leg in self.rank:
                    place = scope_of(leg.first), self.rank[leg]
                    self.last_opening[place] = max(
                        self.last_opening.get(place, 0), leg.first.number
                    )

    def _was_reworded_between(self, earlier: Leg, later: Leg) -> bool:
        """After an overflow or a bad reply, a changed prompt was tried before falling back."""
        fault, sent = fault_met(earlier.last), self.analysis.next_in_call(earlier.last)
        return bool(
            fault
            and (fault.severity == "degraded" or earlier.last.status == 200)
            and sent
            and sent.actor == earlier.last.actor
            and earlier.last.number < sent.number < later.first.number
        )

    def _rank_of(self, attempt: Attempt) -> int | None:
        matching = [
            target
            for target in self.targets
            # Vectors of two models do not mix, so a provider's name alone does not cover them.
            if target.matches(attempt.request)
            and (target.model != "*" or "embed" not in attempt.api)
        ]
        best = max(matching, key=lambda target: target.specificity, default=None)
        return self.targets.index(best) if best else None

    def evidence(self) -> Evidence:
        answered: dict[int, Leg] = {}
        for step in self.analysis.steps:
            if legs := [leg for leg in step.legs if leg in self.rank]:
                breach = self._needless(legs[0], answered.pop(legs[0].topic, None))
                breach = breach or self._disorder(legs) or self._missing(step, legs)
                yield from [breach] if breach else self._clauses(legs)
                if legs[-1].last.outcome == "ok":
                    answered[legs[0].topic] = legs[-1]
        for call in self.analysis.record.calls:
            if not call.attempts and (breach := self._nothing_tried(call)):
                yield breach

    def _clauses(self, legs: list[Leg]) -> Evidence:
        last = legs[-1]
        if len(legs) > 1 or (
            self.rank[last] > 0 and self.analysis.first_trouble < last.first.start_order
        ):
            yield "falls back"
        if fault_met(last.last) and self.analysis.lost_race(last):
            yield "falls back"
        if self.spec.permanent == "stop" and self._is_permanent(last.last):
            yield "stops at a permanent fault"

    def _needless(self, leg: Leg, winner: Leg | None) -> Breach | None:
        if winner is None or self.rank[leg] <= self.rank[winner]:
            return None
        first, reply = leg.first, winner.last
        overlaps = first.start_order < end_of(reply).order
        if not self.spec.ordered and (overlaps or first.actor != reply.actor):
            return None
        if overlaps:
            return self._raced(winner, leg)
        if first.call is None and first.started - end_of(reply).time > self.analysis.instant:
            return None
        return AFTER_SUCCESS.broken(
            (reply, first),
            expected=f"no further target once #{reply.number} had answered",
            observed=f"#{first.number} asked {leg.destination} the same",
        )

    def _raced(self, earlier: Leg, later: Leg) -> Breach:
        return OUT_OF_ORDER.broken(
            (earlier.first, later.first),
            expected=f"{later.destination} only once {earlier.destination} has failed",
            observed=f"#{later.first.number} was sent while #{earlier.first.number} was under way",
        )

    def _is_permanent(self, attempt: Attempt) -> bool:
        fault = fault_met(attempt)
        is_listed = self.spec.on is not None and triggers(self.spec.on, attempt)
        return fault is not None and fault.severity == "permanent" and not is_listed

    def _disorder(self, legs: list[Leg]) -> Breach | None:
        for earlier, later in pairwise(legs):
            is_after = end_of(earlier.last).order < later.first.start_order
            in_turn = is_after and (self.spec.ordered or earlier.last.actor == later.first.actor)
            if self.spec.permanent == "stop" and in_turn and self._is_permanent(earlier.last):
                return AFTER_PERMANENT.broken(
                    (earlier.last, later.first),
                    expected=f"no further target after {describe_failure(earlier.last)}",
                    observed=f"#{later.first.number} went to {later.destination}",
                )
            # Without `run`, a return to an earlier target may be the next call.
            if self.spec.ordered and earlier.first.call and self.rank[later] < self.rank[earlier]:
                return OUT_OF_ORDER.broken(
                    (earlier.first, later.first),
                    expected=" before ".join(self.spec.targets),
                    observed=f"{earlier.destination} before {later.destination}",
                )
        return self._skipped(legs) if self.spec.ordered else None

    def _skipped(self, legs: list[Leg]) -> Breach | None:
        for earlier, leg in pairwise([None, *legs]):
            assert leg
            if earlier and not triggers(self.spec.on, earlier.last):
                continue  # after an overflow or a bad key, some targets are of no use
            first = leg.first
            for rank in range(self.rank[earlier] + 1 if earlier else 0, self.rank[leg]):
                rival = self.on_topic[leg.topic].get(rank)
                if rival and self._began_together(rival.first, first):
                    return self._raced(rival, leg)
                # A call may stay with the target that it has fallen back to.
                if self.first_use.get((scope_of(first), rank), first.number) < first.number:
                    continue
                after = earlier.last if earlier else None
                if not self._is_excused(rank, self.analysis.call_of(first), after, start_of(first)):
                    return (OUT_OF_ORDER if rival else SKIPPED).broken(
                        (first,) if after is None else (after, first),
                        expected=f"{self.targets[rank]} before {leg.destination}",
                        observed=f"#{first.number} went to {leg.destination} without trying it",
                    )
        return None

    def _began_together(self, earlier: Attempt, later: Attempt) -> bool:
        overlap = earlier.start_order < later.start_order < end_of(earlier).order
        return overlap and later.started - earlier.started <= self.analysis.instant

    def _is_excused(
        self, rank: int, call: Call[Any] | None, after: Attempt | None, until: Moment
    ) -> bool:
        since = until
        if after:
            since = min(until, end_of(after))
        elif call:
            since = Moment(call.start_order, call.started)
        lapse = Lapse(
            kind="target",
            target=self.targets[rank],
            call=call,
            after=after,
            since=since,
            until=until,
            due=until.time,
        )
        return self.excused(lapse)

    def _must_go_on(self, attempt: Attempt) -> bool:
        fault = fault_met(attempt)
        if fault is None or attempt.outcome != "failed":
            return False
        if self._is_permanent(attempt):
            return self.spec.permanent == "continue"
        must_change = (fault.severity, fault.resend) == ("degraded", "wrong")
        if must_change and self.analysis.next_in_call(attempt):
            return False
        return triggers(self.spec.on, attempt) or (must_change and self.spec.on is None)

    def _missing(self, step: Step, legs: list[Leg]) -> Breach | None:
        leg = max(legs, key=lambda leg: leg.last.number)
        last = leg.last
        if not self._must_go_on(last) or self.analysis.was_interrupted(leg):
            return None
        if any(other.last.outcome != "failed" and not fault_met(other.last) for other in legs):
            return None
        if any(attempt.stream and text_of(attempt) for attempt in step.attempts):
            return None  # the user may have seen the start of an answer
        if leg.maybe_longer and self.analysis.next_on_topic(last):
            return None
        start = max(self.rank[other] for other in legs) + 1 if self.spec.ordered else 0
        left = range(start, len(self.targets))
        # A fallback that rewrites the conversation looks like a step of its own.
        if any(self.last_opening.get((scope_of(last), rank), 0) > last.number for rank in left):
            return None
        until, call = self.analysis.moved_on(last), self.analysis.call_of(last)
        for rank in left:
            tried = self.on_topic[leg.topic].get(rank)
            if tried and (not self.spec.ordered or tried.first.actor != last.actor):
                if tried.last.outcome == "ok":
                    return None
            elif not self._is_excused(rank, call, last, until):
                return MISSING.broken(
                    (last,),
                    expected=f"a request to {self.targets[rank]} after {describe_failure(last)}",
                    observed="none was sent",
                )
        return None

    def _nothing_tried(self, call: Call[Any]) -> Breach | None:
        """A call that an open breaker kept from the first target, and that went no further."""
        users = self.analysis.memo(
            self, lambda: {c.name for leg in self.rank if (c := self.analysis.call_of(leg.first))}
        )
        if call.name not in users or not isinstance(call.error, Exception | None):
            return None
        until = Moment(call.end_order, call.ended)
        shut = [self._is_excused(rank, call, None, until) for rank in range(len(self.targets))]
        if not shut[0] or all(shut) or not self.analysis.provenance.is_new(call):
            return None
        return MISSING.broken(
            (),
            expected=f"a request to {self.targets[shut.index(False)]}, as {self.targets[0]} is"
            " shut out",
            observed=f"call {call.number} sent none",
            unless=("breaker-blocks-others",),
            call=call,
        )
