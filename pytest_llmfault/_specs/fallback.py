"""The `Fallback` spec."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from math import inf
from typing import Any, Literal, final, get_args

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import (
    Moment,
    destination_of,
    end_of,
    fault_met,
    scope_of,
    start_of,
    text_of,
    triggers,
)
from pytest_llmfault._analysis.chains import FallbackChain
from pytest_llmfault._analysis.conversations import Part, dropped, replacements
from pytest_llmfault._analysis.results import was_aborted
from pytest_llmfault._analysis.steps import RetrySequence, Step
from pytest_llmfault._analysis.wording import describe_failure
from pytest_llmfault._model.events import Attempt, Call
from pytest_llmfault._model.faults import needs_another_request
from pytest_llmfault._model.findings import Cause, Finding
from pytest_llmfault._model.profiles import AppProfile
from pytest_llmfault._model.scenarios import Heal, Outage, Scenario, scenario_for
from pytest_llmfault._model.targets import Target
from pytest_llmfault._model.validation import check_choice, check_flag
from pytest_llmfault._specs.defaults.behaviour import NEVER_GOT_THERE
from pytest_llmfault._specs.defaults.context import CONTEXT_LOST
from pytest_llmfault._specs.defaults.retries import TRANSIENT_UNHANDLED
from pytest_llmfault._specs.rules import Rule
from pytest_llmfault._specs.spec import (
    DOWN,
    Complaint,
    Evidence,
    Excused,
    Omission,
    Spec,
    required_target,
    set_fields,
    set_triggers,
)

Permanent = Literal["stop", "continue", "either"]

# One breaker for all providers keeps a call from every target.
_SHARED_BREAKER = Cause("breaker-blocks-others", "search")
MISSING = Rule(
    "fallback-missing",
    "The application gave up with a target left to try.",
    "Fall back on every error that ends a target's attempts: each SDK has its own classes, and"
    " retry and breaker libraries raise theirs. If this fault is left out on purpose, use on=.",
    explained_by=(*NEVER_GOT_THERE, Cause(_SHARED_BREAKER.rule), _SHARED_BREAKER),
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
DROPPED_CONTEXT = Rule(
    "fallback-dropped-context",
    "A fallback request lacks part of what the failed request held.",
    "Build each provider's request from the same conversation, and convert all of it.",
    impact="high",
)


@final
@dataclass(frozen=True, repr=False, init=False)
class Fallback(Spec):
    """`targets` are tried in order until one answers.

    The next is required when an "expected" fault, or one in `on`, ends a target's attempts, and
    when a request must change and is not resent. After a permanent fault the application must
    `"stop"`, must `"continue"`, or may do `"either"`. `ordered=False` allows racing.
    `keeps` lists what a fallback request must still hold, of "system", "history" and "tools".
    """

    targets: tuple[str, ...]
    on: str | Iterable[str] | None = None
    permanent: Permanent = "either"
    ordered: bool = True
    keeps: tuple[Part, ...] = ()

    rules = (MISSING, SKIPPED, OUT_OF_ORDER, AFTER_SUCCESS, AFTER_PERMANENT, DROPPED_CONTEXT)
    _positional = "targets"

    def __init__(
        self,
        *targets: str,
        on: str | Iterable[str] | None = None,
        permanent: Permanent = "either",
        ordered: bool = True,
        keeps: Part | Iterable[Part] = (),
    ) -> None:
        if len({required_target(target) for target in targets}) < max(2, len(targets)):
            raise ValueError(
                f"Fallback needs two or more different targets, such as 'openai', 'anthropic':"
                f" got {targets!r}."
            )
        check_choice("permanent value", permanent, get_args(Permanent))
        check_flag("ordered", ordered)
        parts = (keeps,) if isinstance(keeps, str) else tuple(keeps)
        for part in parts:
            check_choice("keeps value", part, get_args(Part))
        set_fields(self, targets=targets, permanent=permanent, ordered=ordered, keeps=parts)
        set_triggers(self, on)

    def named_targets(self) -> Collection[Target]:
        return [Target.parse(target) for target in self.targets]

    def scenarios(self, profile: AppProfile) -> Iterator[Scenario]:
        new_calls = profile.new_calls()
        for count in range(1, len(self.targets) + 1):
            down = [Outage(DOWN, target) for target in self.targets[:count]]
            # The second call shows any state that the first has left behind.
            calls = next(new_calls), next(new_calls)
            yield scenario_for(
                "the chain fails, and recovers", *down, *calls, Heal(), next(new_calls)
            )
        for target in self.targets[1:]:
            yield scenario_for("a later target alone is down", Outage(DOWN, target), profile.ask)

    def how_to_exercise(self) -> str:
        return f"No target ever gave out. Try llmfault.outage(target={self.targets[0]!r})."

    def excuses(self, complaint: Complaint, analysis: Analysis) -> bool:
        """With `on=` or `keeps=`, the owner has said which faults and which parts matter."""
        if not isinstance(complaint, Finding) or len(complaint.attempts) < 2:
            return False
        failed, later = complaint.attempts[0], complaint.attempts[-1]
        if not any(target.matches(later.request) for target in self.named_targets()):
            return False
        if complaint.rule == TRANSIENT_UNHANDLED.id:
            return not triggers(self.on, failed)
        is_fallback = failed.call == later.call and destination_of(failed) != destination_of(later)
        return complaint.rule == CONTEXT_LOST.id and bool(self.keeps) and is_fallback

    def judge(self, analysis: Analysis, excused: Excused) -> Evidence:
        return _FallbackJudge(self, analysis, excused).evidence()


class _FallbackJudge:
    def __init__(self, spec: Fallback, analysis: Analysis, excused: Excused) -> None:
        self.spec, self.analysis, self.excused = spec, analysis, excused
        self.chain = FallbackChain(spec.named_targets(), analysis)
        self.targets, self.rank = self.chain.targets, self.chain.rank
        # The names of the functions that use the chain.
        self.callers = {
            call.name for sequence in self.rank if (call := analysis.call_of(sequence.first))
        }

    def _prepares_the_answer(self, attempt: Attempt) -> bool:
        """Whether the call went on without a stage whose reply never reaches its result."""
        analysis, call = self.analysis, self.analysis.call_of(attempt)
        stage, later = analysis.control.stage_of(attempt, call), analysis.next_in_call(attempt)
        if not call or not stage or not later or analysis.may_replace(later, attempt):
            return False
        used = [source for sample in analysis.samples(call) for source in sample.fresh]
        return bool(used) and stage.destination not in map(destination_of, used)

    def _dropped_context(self) -> Evidence:
        for failed, later in replacements(self.analysis):
            ranks = {self.chain.rank_of(failed), self.chain.rank_of(later)}
            if len(ranks) < 2 or None in ranks:
                continue
            must_shrink = needs_another_request(fault_met(failed))
            kept = [part for part in self.spec.keeps if part != "history" or not must_shrink]
            missing = dropped(failed, later, self.analysis.noise)
            if lost := [name for part, name in missing if part in kept]:
                yield DROPPED_CONTEXT.broken(
                    (failed, later),
                    expected=f"the {' and '.join(kept)} of {describe_failure(failed)}",
                    observed=f"#{later.number} lacks {' and '.join(lost)}",
                )
            else:
                yield "keeps the context"

    def evidence(self) -> Evidence:
        if self.spec.keeps:
            yield from self._dropped_context()
        answered: dict[int, RetrySequence] = {}
        for step in self.analysis.steps:
            if sequences := [sequence for sequence in step.sequences if sequence in self.rank]:
                finding = self._needless(
                    sequences[0], answered.pop(sequences[0].conversation, None)
                )
                finding = finding or self._disorder(sequences) or self._missing(step, sequences)
                if finding:
                    yield finding
                else:
                    yield from self._clauses(sequences)
                if sequences[-1].last.outcome == "ok":
                    answered[sequences[0].conversation] = sequences[-1]
        for call in self.analysis.record.calls:
            is_idle = not call.attempts and not self.analysis.service_failures(call)
            if is_idle and (finding := self._nothing_tried(call)):
                yield finding

    def _clauses(self, sequences: list[RetrySequence]) -> Evidence:
        last = sequences[-1]
        if len(sequences) > 1 or (
            self.rank[last] > 0 and self.analysis.first_trouble < last.first.start_order
        ):
            yield "falls back"
        if fault_met(last.last) and self.analysis.lost_race(last):
            yield "falls back"
        if self.spec.permanent == "stop" and self._is_permanent(last.last):
            yield "stops at a permanent fault"

    def _needless(self, sequence: RetrySequence, winner: RetrySequence | None) -> Finding | None:
        if winner is None or self.rank[sequence] <= self.rank[winner]:
            return None
        first, reply = sequence.first, winner.last
        overlaps = first.start_order < end_of(reply).order
        if not self.spec.ordered and (overlaps or first.actor != reply.actor):
            return None
        if overlaps:
            return self._raced(winner, sequence)
        if first.call is None and first.started - end_of(reply).time > self.analysis.instant:
            return None
        return AFTER_SUCCESS.broken(
            (reply, first),
            expected=f"no further target once #{reply.number} had answered",
            observed=f"#{first.number} asked {sequence.destination} the same",
        )

    def _raced(self, earlier: RetrySequence, later: RetrySequence) -> Finding:
        return OUT_OF_ORDER.broken(
            (earlier.first, later.first),
            expected=f"{later.destination} only once {earlier.destination} has failed",
            observed=f"#{later.first.number} was sent while #{earlier.first.number} was under way",
        )

    def _is_permanent(self, attempt: Attempt) -> bool:
        fault = fault_met(attempt)
        is_listed = self.spec.on is not None and triggers(self.spec.on, attempt)
        return fault is not None and fault.severity == "permanent" and not is_listed

    def _disorder(self, sequences: list[RetrySequence]) -> Finding | None:
        for earlier, later in pairwise(sequences):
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
        return self._skipped(sequences) if self.spec.ordered else None

    def _skipped(self, sequences: list[RetrySequence]) -> Finding | None:
        for earlier, sequence in pairwise([None, *sequences]):
            assert sequence
            if earlier and not triggers(self.spec.on, earlier.last):
                continue  # after an overflow or a bad key, some targets are of no use
            first = sequence.first
            for rank in range(self.rank[earlier] + 1 if earlier else 0, self.rank[sequence]):
                rival = self.chain.by_conversation[sequence.conversation].get(rank)
                if rival and self._began_together(rival.first, first):
                    return self._raced(rival, sequence)
                # A call may stay with the target that it has fallen back to.
                if self.chain.first_use.get((scope_of(first), rank), first.number) < first.number:
                    continue
                after = earlier.last if earlier else None
                if not self._is_excused(rank, self.analysis.call_of(first), after, start_of(first)):
                    return (OUT_OF_ORDER if rival else SKIPPED).broken(
                        (first,) if after is None else (after, first),
                        expected=f"{self.targets[rank]} before {sequence.destination}",
                        observed=f"#{first.number} went to {sequence.destination} "
                        "without trying it",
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
            since = start_of(call)
        target = self.targets[rank]
        # A target that has failed permanently need not be tried by later calls.
        failed_at = self.chain.failed_permanently.get(rank, inf)
        if failed_at < (call.start_order if call else since.order):
            return True
        return self.excused(Omission("target", target, call, after, since, until, due=until.time))

    def _must_go_on(self, attempt: Attempt) -> bool:
        fault = fault_met(attempt)
        if fault is None or attempt.outcome != "failed":
            return False
        if self._is_permanent(attempt):
            return self.spec.permanent == "continue"
        must_change = needs_another_request(fault)
        if must_change and self.analysis.next_in_call(attempt):
            return False
        return triggers(self.spec.on, attempt) or (must_change and self.spec.on is None)

    def _missing(self, step: Step, sequences: list[RetrySequence]) -> Finding | None:
        sequence = max(sequences, key=lambda sequence: sequence.last.number)
        last = sequence.last
        if not self._must_go_on(last) or self.analysis.was_interrupted(sequence):
            return None
        if self._prepares_the_answer(last):
            return None
        if any(other.last.outcome != "failed" and not fault_met(other.last) for other in sequences):
            return None
        if any(attempt.stream and text_of(attempt) for attempt in step.attempts):
            return None  # the user may have seen the start of an answer
        if sequence.maybe_longer and self.analysis.next_in_conversation(last):
            return None
        start = max(self.rank[other] for other in sequences) + 1 if self.spec.ordered else 0
        left = range(start, len(self.targets))
        # A fallback that rewrites the conversation looks like a step of its own.
        if any(self.chain.last_opening[scope_of(last), rank] > last.number for rank in left):
            return None
        until, call = self.analysis.moved_on(last), self.analysis.call_of(last)
        for rank in left:
            tried = self.chain.by_conversation[sequence.conversation].get(rank)
            if tried and (not self.spec.ordered or tried.first.actor != last.actor):
                if tried.last.outcome == "ok":
                    return None
            elif not self._is_excused(rank, call, last, until):
                return MISSING.broken(
                    (last,),
                    expected=f"a request to {self.targets[rank]} after {describe_failure(last)}",
                    observed="none was sent",
                    ruled_out=(_SHARED_BREAKER,),
                )
        return None

    def _nothing_tried(self, call: Call[Any]) -> Finding | None:
        """Reports a call that tried no target, although a breaker shut out only some of them."""
        if call.name not in self.callers or was_aborted(call):
            return None
        until = end_of(call)
        shut = [self._is_excused(rank, call, None, until) for rank in range(len(self.targets))]
        if not shut[0] or all(shut) or not self.analysis.provenance.is_new(call):
            return None
        return MISSING.broken(
            (),
            expected=f"a request to {self.targets[shut.index(False)]}, as {self.targets[0]} is"
            " shut out",
            observed=f"call {call.number} sent none",
            call=call,
        )
