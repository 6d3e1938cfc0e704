"""The `Degradation` spec."""

from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal, final, get_args

from pytest_llmfault._checks.analysis import Analysis
from pytest_llmfault._checks.analysis.attempts import (
    Moment,
    conversation_of,
    end_of,
    fault_met,
    is_cut_off,
    is_empty,
    may_be_whole,
    text_of,
)
from pytest_llmfault._checks.analysis.provenance import Served, squeeze
from pytest_llmfault._checks.defaults import conduct, replies
from pytest_llmfault._checks.directed import degradation as directed
from pytest_llmfault._checks.rules import Breach, Rule, describe_failure, excerpt, seconds
from pytest_llmfault._checks.spec import (
    Evidence,
    Excused,
    Lapse,
    Spec,
    as_source,
    check_function,
    label_of,
    required_target,
    set_field,
)
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.scenarios import Scenario, Terrain
from pytest_llmfault._model.targets import Target
from pytest_llmfault._model.validation import check_choice

Tier = Literal["full", "reduced", "cached", "partial", "static"]
Cache = Literal["exact", "similar"]
_TIERS = get_args(Tier)
# "Just answered": so recently that no sensible cache has let the entry expire or be evicted.
_ASKED_WITHIN, _ENDED_WITHIN, _CALLS_WITHIN = 30, 290, 8

RAISED = Rule(
    "degradation-raised",
    "A fault that the application should absorb reached the caller.",
    "Catch every provider's errors around the whole chain, those raised while reading a stream"
    " or parsing a reply too, and serve the next tier.",
    follows_from=(conduct.UNEXPECTED_ERROR.id,),
)
REPLY_DISCARDED = Rule(
    "degradation-reply-discarded",
    "A whole reply arrived, and something worse was served.",
    "Return the first whole reply. Look for an error between receiving and returning it.",
)
CACHE_MISSED = Rule(
    "degradation-cache-missed",
    "A prompt that had just been answered was not served from the cache.",
    "Store every whole reply and nothing else, and look in the cache before the static reply.",
)
CACHED_BAD_REPLY = Rule(
    "degradation-cached-bad-reply",
    "The cache served a reply that had been cut off.",
    "Store a reply only once it has content and a normal finish reason.",
)
CACHED_OTHER_PROMPT = Rule(
    "degradation-cached-other-prompt",
    "The cache served the reply to another prompt.",
    'Key the cache on the whole prompt. If similar prompts may share answers, use cache="similar".',
)
WRONG_TIER = Rule(
    "degradation-wrong-tier",
    "A result names another tier than the one that it came from.",
    "Set the tier where the answer is chosen. Only a whole reply is full or reduced, and"
    " reduced= says which targets are which.",
)
UNDECLARED_TIER = Rule(
    "degradation-undeclared-tier",
    "A result came from a tier that the spec does not list.",
    f"List it, or map the application's names in tier= to: {', '.join(_TIERS)}.",
)


@final
@dataclass(frozen=True, repr=False, init=False)
class Degradation(Spec):
    """When providers fail, the application answers from the best of `tiers` that it can.

    `tier` reads from a result which tier it claims to be, and the claim must be true. `reduced`
    names the targets of that tier. With `cache="similar"` another prompt's reply may be served.
    """

    tiers: tuple[Tier, ...]
    tier: Callable[[Any], object] | None = None
    reduced: tuple[str, ...] = ()
    cache: Cache = "exact"

    rules = (
        RAISED,
        REPLY_DISCARDED,
        CACHE_MISSED,
        CACHED_BAD_REPLY,
        CACHED_OTHER_PROMPT,
        WRONG_TIER,
        UNDECLARED_TIER,
    )

    def __init__(
        self,
        *tiers: Tier,
        tier: Callable[[Any], object] | None = None,
        reduced: str | Iterable[str] = (),
        cache: Cache = "exact",
    ) -> None:
        if not tiers:
            raise ValueError("Degradation needs its tiers, such as 'full', 'cached', 'static'.")
        for name in tiers:
            check_choice("tier", name, _TIERS)
        if tier is not None:
            check_function("tier", tier, "from a call's result to the name of its tier")
        targets = (reduced,) if isinstance(reduced, str) else tuple(reduced)
        for target in targets:
            required_target(target)
        if targets and "reduced" not in tiers:
            raise ValueError(f"reduced={reduced!r} needs 'reduced' among the tiers.")
        check_choice("cache value", cache, get_args(Cache))
        set_field(self, "tiers", tiers)
        set_field(self, "tier", tier)
        set_field(self, "reduced", targets)
        set_field(self, "cache", cache)

    def __repr__(self) -> str:
        return as_source(self, *self.tiers, without=["tiers"])

    def named_targets(self) -> Collection[Target]:
        return [Target.parse(target) for target in self.reduced]

    def scenarios(self, terrain: Terrain) -> Iterable[Scenario]:
        return directed.scenarios(self, terrain)

    def how_to_exercise(self) -> str:
        return (
            "No call met a fault that it could absorb. Call llmfault.run() once, start"
            " llmfault.outage(), then run the same prompt and a new one."
        )

    def overrides(self, breach: Breach, analysis: Analysis) -> bool:
        if breach.rule == replies.BAD_REPLY_ACCEPTED.id and breach.call is not None:
            claim = _claim(self, analysis.provenance.served[breach.call])
            return claim in ("full", "reduced", "partial")
        if breach.rule != replies.WRONG_ANSWER.id or breach.call is None:
            return False
        return not analysis.provenance.served[breach.call].fresh  # so it came from a cache

    def judge(self, analysis: Analysis, excused: Excused) -> Evidence:
        return _Judge(self, analysis, excused).evidence()


def _claim(spec: Degradation, served: Served) -> str | None:
    if spec.tier is None or served.failed:
        return None
    return label_of(spec.tier(served.call.value), _TIERS)


def _received(served: Served) -> list[Attempt]:
    """The call's attempts, less those that went on behind its back."""
    end = served.call.end_order
    return [attempt for attempt in served.call.attempts if attempt.start_order < end]


class _Judge:
    def __init__(self, spec: Degradation, analysis: Analysis, excused: Excused) -> None:
        self.spec, self.analysis, self.excused = spec, analysis, excused
        self.reduced = spec.named_targets()
        self.recent: deque[Served] = deque(maxlen=_CALLS_WITHIN)
        self.last_failure: Attempt | None = None
        # Results that no reply can have been behind, each with the prompts that it was given for.
        self.stock_answers: dict[str, set[tuple[str, ...]]] = {}

    def evidence(self) -> Evidence:
        for served in self.analysis.provenance:
            if not isinstance(served.call.error, Exception | None):
                continue  # crashed or cancelled
            attempts = _received(served)
            failures = [attempt for attempt in attempts if fault_met(attempt)]
            self.last_failure = failures[-1] if failures else self.last_failure
            if served.failed:
                yield from self._judge_error(served, attempts, failures)
            else:
                yield from self._judge_result(served, attempts, failures)
            self.recent.append(served)

    def _judge_error(
        self, served: Served, attempts: list[Attempt], failures: list[Attempt]
    ) -> Evidence:
        # With no request of its own, it was refused by a breaker that earlier failures opened.
        causes = failures if attempts else list(filter(None, [self.last_failure]))
        faults = [fault for attempt in causes if (fault := fault_met(attempt))]
        if not faults or any(fault.severity == "permanent" for fault in faults):
            return
        if served.call.error is not None and served.call.value:
            return  # it had begun to stream an answer, and can only break off
        if self._has_a_tier_left(served, attempts):
            yield RAISED.broken(
                causes[-1:],
                expected=f"an answer in spite of {describe_failure(causes[-1])}",
                observed=conduct.describe_ending(served.call),
                call=served.call,
            )

    def _has_a_tier_left(self, served: Served, attempts: list[Attempt]) -> bool:
        if "static" in self.spec.tiers or self._just_answered(served, attempts):
            return True
        call = served.call
        since, until = Moment(call.start_order, call.started), Moment(call.end_order, call.ended)
        after = attempts[-1] if attempts else None
        if after and after.status == 200:
            return False  # falling back is optional here
        return any(
            not any(target.matches(attempt.request) for attempt in attempts)
            and not self.excused(
                Lapse(kind="target", target=target, call=call, after=after, since=since,
                      until=until, due=call.ended)
            )
            for target in self.reduced
        )  # fmt: skip

    def _judge_result(
        self, served: Served, attempts: list[Attempt], failures: list[Attempt]
    ) -> Evidence:
        claim = _claim(self.spec, served)
        if not attempts and self.last_failure and not served.reused:
            failures = [self.last_failure]
        if any((fault := fault_met(a)) and fault.severity != "permanent" for a in failures) or any(
            a.outcome == "pending" or end_of(a).order > served.call.end_order for a in attempts
        ):
            yield "never raises"
        answered = self._just_answered(served, attempts)
        if answered and served.reused and self.last_failure:
            yield "serves the cache"
        breach = (
            self._bad_cache_entry(served, claim)
            or self._discarded(served, attempts, claim)
            or self._untrue(served, attempts, claim)
            or (answered and self._missed(served, answered, claim))
        )
        if breach:
            yield breach
        if attempts and not served.reused and not any(map(text_of, attempts)):
            self.stock_answers.setdefault(self._wording(served), set()).add(served.prompt)

    def _wording(self, served: Served) -> str:
        """The result's text, less the name of its tier."""
        claim = _claim(self.spec, served)
        return squeeze("".join(piece for piece in served.result.pieces if piece.lower() != claim))

    def _bad_cache_entry(self, served: Served, claim: str | None) -> Breach | None:
        source = self.analysis.provenance.answer_to_another_prompt(served)
        if source and self.spec.cache == "exact":
            return replies.misdelivered(CACHED_OTHER_PROMPT, served, source, "error")
        if served.fresh or claim == "partial" or not served.reused:
            return None
        source = served.reused[0]
        if not all(map(is_cut_off, served.reused)):
            return None
        return CACHED_BAD_REPLY.broken(
            (source,),
            expected="only whole replies in the cache",
            observed=f"call {served.call.number} returned the fragment that"
            f" {describe_failure(source)} left",
            call=served.call,
        )

    def _discarded(
        self, served: Served, attempts: list[Attempt], claim: str | None
    ) -> Breach | None:
        last = attempts[-1] if attempts else None
        if not last or last.outcome != "ok" or end_of(last).order > served.call.end_order:
            return None
        if not text_of(last) or (last.reply and last.reply.tool_calls):
            return None
        if any(map(may_be_whole, served.fresh)) or self.analysis.let_go(last) < end_of(last):
            return None
        if claim is None:
            is_stock = served.result.is_text and self._wording(served) in self.stock_answers
            is_worse = bool(served.reused) or (is_stock and self.analysis.provenance.is_traceable)
        else:
            is_worse = claim in ("static", "cached")
        if not is_worse:
            return None
        return REPLY_DISCARDED.broken(
            (last,),
            expected=f"the reply to #{last.number}",
            observed=f"call {served.call.number} returned {excerpt(served.result.text)}",
        )

    def _tier_of(self, attempt: Attempt) -> set[str]:
        if not self.reduced:
            return {"full", "reduced"} if "reduced" in self.spec.tiers else {"full"}
        return {"reduced" if any(t.matches(attempt.request) for t in self.reduced) else "full"}

    def _possible_tiers(self, served: Served, attempts: list[Attempt]) -> set[str]:
        whole = [attempt for attempt in served.fresh if may_be_whole(attempt)]
        if served.fresh:
            # Several fragments may be one reply that the model was asked to continue.
            tiers = {tier for attempt in whole for tier in self._tier_of(attempt)}
            if whole and not all(attempt.outcome == "ok" for attempt in attempts):
                tiers |= {t for a in attempts if a.outcome == "ok" for t in self._tier_of(a)}
            return tiers | {"partial"}
        if served.reused:
            if not any(map(may_be_whole, served.reused)):
                return {"partial"}
            # Straight from a cache in front of the provider, it is as good as it ever was.
            return {"cached"} | (set() if attempts else self._tier_of(served.reused[0]))
        tiers = {t for a in attempts if may_be_whole(a) for t in self._tier_of(a)} | {"static"}
        if any(attempt.reply and not is_empty(attempt) for attempt in attempts):
            tiers.add("partial")
        if not attempts and not self.analysis.provenance.is_new(served.call):
            tiers |= {"full", "reduced"}
        others = self.stock_answers.get(self._wording(served), set())
        is_stock = len(others) > (served.prompt in others) and self.analysis.provenance.is_traceable
        return tiers if is_stock and self.spec.cache == "exact" else tiers | {"cached"}

    def _untrue(self, served: Served, attempts: list[Attempt], claim: str | None) -> Breach | None:
        number, evidence = served.call.number, (*served.reused[:1], *attempts[-1:])
        possible = self._possible_tiers(served, attempts)
        if claim == "reduced" and "reduced" not in self.spec.tiers and "full" in possible:
            return None  # the spec does not say which models are the lesser ones
        if claim in _TIERS and claim not in possible:
            truth = min(possible, key=("full", "reduced", "static", "cached", "partial").index)
            source = (served.fresh or served.reused or (None,))[-1]
            origin = (
                f"it came from {describe_failure(source)}" if source else "it had no whole reply"
            )
            return WRONG_TIER.broken(
                (source,) if source else evidence,
                expected=f"tier {truth!r}, since {origin}",
                observed=f"call {number} claimed {claim!r}",
                call=served.call,
            )
        if claim is None and attempts and possible == {"cached"}:
            claim = "cached"
        if claim is None or claim in self.spec.tiers:
            return None
        return UNDECLARED_TIER.broken(
            evidence,
            expected=f"one of {', '.join(self.spec.tiers)}",
            observed=f"call {number} served {excerpt(claim)}",
            call=served.call,
        )

    def _just_answered(self, served: Served, attempts: list[Attempt]) -> Served | None:
        """The call whose reply the cache owes to this one, if this one met an outage."""
        faults = (fault_met(attempt) for attempt in attempts)
        if "cached" not in self.spec.tiers or not all(f and f.resend == "expected" for f in faults):
            return None
        call = served.call
        for earlier in reversed(self.recent):
            before, sent = earlier.call, earlier.call.attempts
            if before.name != call.name or earlier.arguments != served.arguments or not sent:
                continue
            if attempts and conversation_of(sent[0]) != conversation_of(attempts[0]):
                continue
            if not (attempts or served.arguments) or before.end_order > call.start_order:
                continue
            if (
                call.started - before.ended > _ASKED_WITHIN
                or call.ended - before.ended > _ENDED_WITHIN
            ):
                return None
            if earlier.failed or sent[-1].outcome != "ok" or not text_of(sent[-1]):
                continue
            if self._tier_of(sent[-1]) == {"full"} and _claim(self.spec, earlier) in (None, "full"):
                return earlier
        return None

    def _missed(self, served: Served, earlier: Served, claim: str | None) -> Breach | None:
        if served.reused or squeeze(served.result.text) == squeeze(earlier.result.text):
            return None
        if squeeze(text_of(earlier.call.attempts[-1])) in squeeze(served.result.text):
            return None  # a reply without markers, which other prompts got as well
        if claim != "static" and not earlier.fresh:
            return None  # the application rewrites replies, so we could not recognise this one
        ago = seconds(served.call.started - earlier.call.ended)
        return CACHE_MISSED.broken(
            (earlier.call.attempts[-1], *served.call.attempts[-1:]),
            expected=f"the answer that the same prompt got {ago} before",
            observed=f"call {served.call.number} returned {excerpt(served.result.text)}",
            call=served.call,
        )
