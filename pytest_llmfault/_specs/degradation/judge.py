"""Judges a history by the `Degradation` spec."""

from collections import deque
from collections.abc import Collection
from typing import Protocol

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import (
    conversation_of,
    end_of,
    fault_met,
    is_cut_off,
    is_empty,
    may_be_whole,
    resend_advice,
    start_of,
    text_of,
)
from pytest_llmfault._analysis.marks import is_blank, mark_of
from pytest_llmfault._analysis.provenance import TracedResult, squeeze
from pytest_llmfault._analysis.results import gave_items_before_failing, label_of, was_aborted
from pytest_llmfault._analysis.tiers import (
    TIERS,
    hands_replies_on,
    has_made_up_vector,
    is_list_of_numbers,
)
from pytest_llmfault._analysis.wording import describe_failure, excerpt, seconds
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.snapshots import Reader
from pytest_llmfault._model.targets import Target
from pytest_llmfault._specs.defaults import behaviour, replies
from pytest_llmfault._specs.degradation import rules
from pytest_llmfault._specs.spec import (
    Evidence,
    Excused,
    Omission,
)

# Within these limits, in seconds and in calls, no sensible cache has expired or evicted an entry.
_ASKED_WITHIN, _ENDED_WITHIN, _CALLS_WITHIN = 30, 290, 8


class DegradationTerms(Protocol):
    """What the judge reads of the spec, whose module imports this one."""

    @property
    def tiers(self) -> Collection[str]: ...

    @property
    def tier(self) -> Reader | None: ...

    @property
    def cache(self) -> str: ...

    def named_targets(self) -> Collection[Target]: ...


def claimed_tier(spec: DegradationTerms, traced: TracedResult) -> str | None:
    """The tier that the result says it came from. None if the spec cannot read that."""
    if spec.tier is None or traced.failed:
        return None
    return label_of(traced.call.snapshot.read(spec.tier), TIERS)


def _received(traced: TracedResult) -> list[Attempt]:
    """The call's attempts, without those that began in the background after it had ended."""
    end = traced.call.end_order
    return [attempt for attempt in traced.call.attempts if attempt.start_order < end]


class DegradationJudge:
    """Goes through the calls in order, since a cache's duties depend on the earlier ones."""

    def __init__(self, spec: DegradationTerms, analysis: Analysis, excused: Excused) -> None:
        self.spec, self.analysis, self.excused = spec, analysis, excused
        self.reduced = spec.named_targets()
        self.recent: deque[TracedResult] = deque(maxlen=_CALLS_WITHIN)
        self.last_failure: Attempt | None = None
        # Maps the text of each result that came from no reply to the prompts that got it.
        self.stock_answers: dict[str, set[tuple[str, ...]]] = {}

    def evidence(self) -> Evidence:
        for traced in self.analysis.provenance:
            if was_aborted(traced.call):
                continue
            attempts = _received(traced)
            failures = [attempt for attempt in attempts if fault_met(attempt)]
            self.last_failure = failures[-1] if failures else self.last_failure
            if traced.failed:
                yield from self._judge_error(traced, attempts, failures)
            else:
                yield from self._judge_result(traced, attempts, failures)
            self.recent.append(traced)

    def _judge_error(
        self, traced: TracedResult, attempts: list[Attempt], failures: list[Attempt]
    ) -> Evidence:
        # A call that sent no request was refused by a breaker that earlier failures opened.
        causes = failures if attempts else list(filter(None, [self.last_failure]))
        if "static" in self.spec.tiers:  # Some answer is promised, whatever is down.
            causes = [*causes, *self.analysis.service_failures(traced.call)]
        faults = [fault for attempt in causes if (fault := fault_met(attempt))]
        if not faults or any(fault.severity == "permanent" for fault in faults):
            return
        if gave_items_before_failing(traced.call):
            return  # the call had begun to stream an answer, and can only break off
        if self._has_a_tier_left(traced, attempts):
            yield rules.RAISED.broken(
                causes[-1:],
                expected=f"an answer in spite of {describe_failure(causes[-1])}",
                observed=behaviour.describe_ending(traced.call),
                call=traced.call,
            )

    def _has_a_tier_left(self, traced: TracedResult, attempts: list[Attempt]) -> bool:
        if "static" in self.spec.tiers or self._just_answered(traced, attempts):
            return True
        call = traced.call
        since, until = start_of(call), end_of(call)
        after = attempts[-1] if attempts else None
        if after and after.status == 200:
            return False  # after a bad reply, falling back is optional
        untried = [t for t in self.reduced if not any(t.matches(a.request) for a in attempts)]
        omissions = (Omission("target", t, call, after, since, until, call.ended) for t in untried)
        return not all(map(self.excused, omissions))

    def _judge_result(
        self, traced: TracedResult, attempts: list[Attempt], failures: list[Attempt]
    ) -> Evidence:
        claim = claimed_tier(self.spec, traced)
        if not attempts and self.last_failure and not traced.reused:
            failures = [self.last_failure]
        if any((fault := fault_met(a)) and fault.severity != "permanent" for a in failures) or any(
            a.outcome == "pending" or end_of(a).order > traced.call.end_order for a in attempts
        ):
            yield "never raises"
        answered = self._just_answered(traced, attempts)
        if answered and traced.reused and self.last_failure:
            yield "serves the cache"
        # A reply may be withheld because a service, such as a moderator, could not be asked.
        is_excused = bool(self.analysis.service_failures(traced.call))
        finding = (
            self._bad_cache_entry(traced, claim)
            or (not is_excused and self._discarded(traced, attempts, claim))
            or self._untrue(traced, attempts, claim)
            or (not is_excused and answered and self._missed(traced, answered, claim))
        )
        if finding:
            yield finding
        had_no_reply = attempts and not traced.reused and not any(map(text_of, attempts))
        # A reply that several prompts got has no one source, but is no stock answer either.
        if had_no_reply and not self.analysis.provenance.was_replied(self._wording(traced)):
            self.stock_answers.setdefault(self._wording(traced), set()).add(traced.prompt)

    def _wording(self, traced: TracedResult) -> str:
        """The result's text, less the name of its tier."""
        claim = claimed_tier(self.spec, traced)
        return squeeze("".join(piece for piece in traced.result.pieces if piece.lower() != claim))

    def _bad_cache_entry(self, traced: TracedResult, claim: str | None) -> Finding | None:
        source = self.analysis.provenance.answer_to_another_prompt(traced)
        if source and self.spec.cache == "exact":
            return replies.misdelivered(rules.CACHED_OTHER_PROMPT, traced, source, "error")
        if traced.fresh or claim == "partial" or not traced.reused:
            return None
        source = traced.reused[0]
        if not all(map(is_cut_off, traced.reused)):
            return None
        return rules.CACHED_BAD_REPLY.broken(
            (source,),
            expected="only whole replies in the cache",
            observed=f"call {traced.call.number} returned the fragment that"
            f" {describe_failure(source)} left",
            call=traced.call,
        )

    def _discarded(
        self, traced: TracedResult, attempts: list[Attempt], claim: str | None
    ) -> Finding | None:
        last = attempts[-1] if attempts else None
        if not last or last.outcome != "ok" or end_of(last).order > traced.call.end_order:
            return None
        if not text_of(last) or (last.reply and last.reply.tool_calls):
            return None
        if any(map(may_be_whole, traced.fresh)) or self.analysis.let_go(last) < end_of(last):
            return None
        if claim is None:
            is_stock = traced.result.is_text and self._wording(traced) in self.stock_answers
            is_worse = bool(traced.reused) or (is_stock and self.analysis.provenance.is_traceable)
        else:
            is_worse = claim in ("static", "cached")
        if not is_worse:
            return None
        return rules.REPLY_DISCARDED.broken(
            (last,),
            expected=f"the reply to #{last.number}",
            observed=f"call {traced.call.number} returned {excerpt(traced.result.text)}",
            call=traced.call,
        )

    def _tier_of(self, attempt: Attempt) -> set[str]:
        if not self.reduced:
            return {"full", "reduced"} if "reduced" in self.spec.tiers else {"full"}
        return {"reduced" if any(t.matches(attempt.request) for t in self.reduced) else "full"}

    def _possible_tiers(self, traced: TracedResult, attempts: list[Attempt]) -> set[str]:
        if has_made_up_vector(traced, self.analysis):
            return {"static", "partial"} if traced.fresh or traced.reused else {"static"}
        whole = [attempt for attempt in traced.fresh if may_be_whole(attempt)]
        if traced.fresh:
            # Several fragments may be one reply that the model was asked to continue.
            tiers = {tier for attempt in whole for tier in self._tier_of(attempt)}
            if whole and not all(attempt.outcome == "ok" for attempt in attempts):
                tiers |= {t for a in attempts if a.outcome == "ok" for t in self._tier_of(a)}
            return tiers | {"partial"}
        if traced.reused:
            if not any(map(may_be_whole, traced.reused)):
                return {"partial"}
            # A reply from a cache in front of the provider may keep its original tier.
            return {"cached"} | (set() if attempts else self._tier_of(traced.reused[0]))
        tiers = {t for a in attempts if may_be_whole(a) for t in self._tier_of(a)} | {"static"}
        if any(attempt.reply and not is_empty(attempt) for attempt in attempts):
            tiers.add("partial")
        if not attempts and not self.analysis.provenance.is_new(traced.call):
            tiers |= {"full", "reduced"}
        others = self.stock_answers.get(self._wording(traced), set())
        is_stock = len(others) > (traced.prompt in others) and self.analysis.provenance.is_traceable
        return tiers if is_stock and self.spec.cache == "exact" else tiers | {"cached"}

    def _untrue(
        self, traced: TracedResult, attempts: list[Attempt], claim: str | None
    ) -> Finding | None:
        number, evidence = traced.call.number, (*traced.reused[:1], *attempts[-1:])
        possible = self._possible_tiers(traced, attempts)
        if claim == "reduced" and "reduced" not in self.spec.tiers and "full" in possible:
            return None  # the spec does not say which models are the lesser ones
        if claim in TIERS and claim not in possible:
            truth = min(possible, key=("full", "reduced", "static", "cached", "partial").index)
            source = (traced.fresh or traced.reused or (None,))[-1]
            origin = (
                f"it came from {describe_failure(source)}" if source else "it had no whole reply"
            )
            return rules.WRONG_TIER.broken(
                (source,) if source else evidence,
                expected=f"tier {truth!r}, since {origin}",
                observed=f"call {number} claimed {claim!r}",
                call=traced.call,
            )
        if claim is None and attempts and possible == {"cached"}:
            claim = "cached"
        if claim is None and self._is_made_up(traced):
            claim = "static"
        if claim is None or claim in self.spec.tiers:
            return None
        return rules.UNDECLARED_TIER.broken(
            evidence,
            expected=f"one of {', '.join(self.spec.tiers)}",
            observed=f"call {number} served {excerpt(claim)}",
            call=traced.call,
        )

    def _is_made_up(self, traced: TracedResult) -> bool:
        """Whether the result passes for an answer, although no model sent it."""
        analysis = self.analysis
        if has_made_up_vector(traced, analysis):
            return is_list_of_numbers(traced.call) or mark_of(traced, analysis) == "unmarked"
        if traced.fresh or traced.reused or not hands_replies_on(traced.call, analysis):
            return False
        return not is_blank(traced, analysis) and mark_of(traced, analysis) == "unmarked"

    def _just_answered(self, traced: TracedResult, attempts: list[Attempt]) -> TracedResult | None:
        """If this call met an outage, the recent call whose reply the cache should have served."""
        is_outage = all(resend_advice(attempt) == "expected" for attempt in attempts)
        if "cached" not in self.spec.tiers or not is_outage:
            return None
        call = traced.call
        for earlier in reversed(self.recent):
            before, sent = earlier.call, earlier.call.attempts
            if before.name != call.name or earlier.arguments != traced.arguments or not sent:
                continue
            if attempts and conversation_of(sent[0]) != conversation_of(attempts[0]):
                continue
            if not (attempts or traced.arguments) or before.end_order > call.start_order:
                continue
            asked_after, ended_after = call.started - before.ended, call.ended - before.ended
            if asked_after > _ASKED_WITHIN or ended_after > _ENDED_WITHIN:
                return None
            if earlier.failed or sent[-1].outcome != "ok" or not text_of(sent[-1]):
                continue
            is_full = self._tier_of(sent[-1]) == {"full"}
            if is_full and claimed_tier(self.spec, earlier) in (None, "full"):
                return earlier
        return None

    def _missed(
        self, traced: TracedResult, earlier: TracedResult, claim: str | None
    ) -> Finding | None:
        if traced.reused or squeeze(traced.result.text) == squeeze(earlier.result.text):
            return None
        if squeeze(text_of(earlier.call.attempts[-1])) in squeeze(traced.result.text):
            return None  # the reply was served, but has no markers to trace it by
        if claim != "static" and not earlier.fresh:
            return None  # the application rewrites replies, so we could not recognise this one
        ago = seconds(traced.call.started - earlier.call.ended)
        return rules.CACHE_MISSED.broken(
            (earlier.call.attempts[-1], *traced.call.attempts[-1:]),
            expected=f"the answer that the same prompt got {ago} before",
            observed=f"call {traced.call.number} returned {excerpt(traced.result.text)}",
            call=traced.call,
        )
