"""The `Timeouts` spec."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal, final

from pytest_llmfault._checks.analysis import Analysis
from pytest_llmfault._checks.analysis.attempts import destination_of, end_of, stalls, was_abandoned
from pytest_llmfault._checks.defaults.conduct import NO_TIMEOUT, blocked_loop
from pytest_llmfault._checks.directed import timeouts as directed
from pytest_llmfault._checks.rules import Breach, Rule, describe_failure, seconds
from pytest_llmfault._checks.spec import Evidence, Excused, Lapse, Spec
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.faults import NoResponse, Trickle
from pytest_llmfault._model.scenarios import Scenario, Terrain
from pytest_llmfault._model.targets import Target
from pytest_llmfault._model.validation import check_seconds

CONNECT = Rule(
    "timeouts-connect-exceeded",
    "The application waited too long for a connection.",
    "Set the client's connect timeout, as in timeout=Timeout(30, connect=5).",
)
READ = Rule(
    "timeouts-read-exceeded",
    "The application waited too long for a silent provider.",
    "Give every client a timeout, those of the fallbacks too. The SDKs' default is 10 minutes.",
)
TOTAL = Rule(
    "timeouts-total-exceeded",
    "A call outlasted its total time.",
    "A client's timeout holds for each read, so keep-alives and retries outlast it. Put one"
    " deadline around the whole call, such as asyncio.timeout().",
    follows_from=(CONNECT.id, READ.id),
)
_Phase = Literal["connect", "read"]


@final
@dataclass(frozen=True, repr=False, kw_only=True)
class Timeouts(Spec):
    """The application gives up in time, by whatever means.

    It waits `connect` seconds at most for a connection and `read` seconds through a silence, and
    each call ends within `total` seconds.
    """

    connect: float | None = None
    read: float | None = None
    total: float | None = None
    target: str | None = None

    rules = (CONNECT, READ, TOTAL)

    def __post_init__(self) -> None:
        limits = {"connect": self.connect, "read": self.read, "total": self.total}
        if all(limit is None for limit in limits.values()):
            raise ValueError("Timeouts needs at least one of connect=, read= and total=.")
        for name, limit in limits.items():
            if limit is not None:
                check_seconds(name, limit)
        Target.parse(self.target)

    def named_targets(self) -> Collection[Target]:
        return (Target.parse(self.target),)

    def scenarios(self, terrain: Terrain) -> Iterable[Scenario]:
        return directed.scenarios(self, terrain)

    def how_to_exercise(self) -> str:
        fault = "connect_timeout" if self.read is None and self.total is None else "hang"
        where = f", target={self.target!r}" if self.target else ""
        return f"No request was kept waiting. Try llmfault.inject(faults.{fault}(){where})."

    def overrides(self, breach: Breach, analysis: Analysis) -> bool:
        if breach.rule != NO_TIMEOUT.id or not breach.attempts:
            return False
        attempt = breach.attempts[0]
        limits = self.total, self._limit(_phase(attempt))
        waited = end_of(attempt).time - attempt.started
        return Target.parse(self.target).matches(attempt.request) and any(
            limit is not None and waited > analysis.at_most(limit) for limit in limits
        )

    def excuses(self, lapse: Lapse, analysis: Analysis) -> bool:
        """A call need not start what it would have no time to finish."""
        if self.total is None or lapse.after is None or lapse.kind == "wait":
            return False
        if not Target.parse(self.target).matches(lapse.after.request):
            return False
        began = lapse.call.started if lapse.call else lapse.after.started
        like_the_last = lapse.since.time - lapse.after.started
        return analysis.at_most(lapse.due + like_the_last - began) >= self.total

    def judge(self, analysis: Analysis, excused: Excused) -> Evidence:
        target = Target.parse(self.target)
        for attempt in analysis.record.attempts:
            if _kept_waiting(attempt) and target.matches(attempt.request):
                yield from self._judge_request(attempt, analysis)
        if self.total is None:
            return
        for call in analysis.record.calls:
            attempts = [attempt for attempt in call.attempts if target.matches(attempt.request)]
            if call.duration > analysis.at_most(self.total) and (attempts or not self.target):
                yield TOTAL.broken(
                    attempts,
                    expected=f"every call ends within {seconds(self.total)}",
                    observed=f"call {call.number} took {seconds(call.duration)}",
                    call=call,
                    unless=blocked_loop(analysis),
                )
            elif any(attempt.outcome != "ok" and _kept_waiting(attempt) for attempt in attempts):
                yield "total"

    def _limit(self, phase: _Phase | None) -> float | None:
        return None if phase is None else self.connect if phase == "connect" else self.read

    def _judge_request(self, attempt: Attempt, analysis: Analysis) -> Evidence:
        let_go = analysis.let_go(attempt).time
        waited = min(let_go, analysis.record.now) - attempt.started
        gave_up = attempt.outcome != "ok" and let_go <= analysis.record.now and waited > 0
        phase = _phase(attempt)
        if phase and (limit := self._limit(phase)) is not None:
            # A stream's time before its silence is no part of the wait.
            own = getattr(attempt.timeouts, phase)
            silence = waited if own is None else min(waited, own)
            if silence > analysis.at_most(limit) and not _given_up_unseen(attempt, analysis):
                yield (CONNECT if phase == "connect" else READ).broken(
                    (attempt,),
                    expected=f"{describe_failure(attempt)} is given up within {seconds(limit)}",
                    observed=f"it was waited for {seconds(waited)}; its own {phase} timeout is"
                    f" {'not set' if own is None else seconds(own)}",
                )
                return
            if gave_up:
                yield phase
        if (
            self.total is not None
            and attempt.call is None
            and waited > analysis.at_most(self.total)
        ):
            yield TOTAL.broken(
                (attempt,),
                expected=f"every call ends within {seconds(self.total)}",
                observed=f"{describe_failure(attempt)} alone took {seconds(waited)}",
            )


def _given_up_unseen(attempt: Attempt, analysis: Analysis) -> bool:
    """Whether it may have been left to a thread, with a backoff of unknown length after that.

    The last attempt on a target is followed by no backoff, and so shows the true timeout.
    """
    again = analysis.next_on_topic(attempt)
    if again is None or again.sdk_retry or destination_of(again) != destination_of(attempt):
        return False
    return attempt.outcome == "ok" or (
        attempt.outcome != "cancelled" and again.actor != attempt.actor
    )


def _kept_waiting(attempt: Attempt) -> bool:
    return stalls(attempt) or was_abandoned(attempt)


def _phase(attempt: Attempt) -> _Phase | None:
    match attempt.fault and attempt.fault.effect:
        case NoResponse(ending="unreachable"):
            return "read" if attempt.served else "connect"  # a socket has accepted it already
        case Trickle():
            return None  # it is never silent
    return "read"
