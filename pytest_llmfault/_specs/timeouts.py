"""The `Timeouts` spec."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, final

from pytest_llmfault import faults
from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import destination_of, end_of, stalls, was_abandoned
from pytest_llmfault._analysis.wording import describe_failure, seconds
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.faults import NoResponse, Trickle
from pytest_llmfault._model.findings import Cause, Finding
from pytest_llmfault._model.profiles import AppProfile
from pytest_llmfault._model.scenarios import Outage, Scenario, scenario_for
from pytest_llmfault._model.targets import Target
from pytest_llmfault._model.validation import check_seconds
from pytest_llmfault._specs.defaults.behaviour import NO_TIMEOUT, TIMERS_BLOCKED, loop_ran_freely
from pytest_llmfault._specs.rules import Rule
from pytest_llmfault._specs.spec import (
    LONGEST_WAIT,
    Complaint,
    Evidence,
    Excused,
    Omission,
    Spec,
    check_given,
)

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
    explained_by=(Cause(CONNECT.id), Cause(READ.id), TIMERS_BLOCKED),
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
    takes_services = True

    def __post_init__(self) -> None:
        if self.connect is None and self.read is None and self.total is None:
            raise ValueError("Timeouts needs at least one of connect=, read= and total=.")
        check_given(check_seconds, connect=self.connect, read=self.read, total=self.total)
        Target.parse(self.target)

    def scenarios(self, profile: AppProfile) -> Iterator[Scenario]:
        for endpoint in profile.matching(self.target):
            for limit in filter(None, (self.read, self.total)):
                for share, clause in (
                    (0.99, "just inside a timeout"),
                    (1.01, "just past a timeout"),
                ):
                    slow = endpoint.inject(faults.latency(round(limit * share, 6)))
                    yield endpoint.scenario(f"a reply {clause}", slow, profile.ask)
        if self.total is None:
            return
        # The first Retry-After fits into the total only once, and the second not at all.
        slowest = [
            faults.hang(),
            faults.connect_timeout(),
            faults.stream_stall(),
            faults.trickle(max(600, self.total * 2)),
            faults.rate_limit(retry_after=min(LONGEST_WAIT, round(self.total * 0.6, 3))),
            faults.rate_limit(retry_after=self.total + 1),
        ]
        for fault in slowest:
            yield scenario_for(
                "every model as slow as can be", Outage(fault, self.target), profile.ask
            )

    def how_to_exercise(self) -> str:
        fault = "connect_timeout" if self.read is None and self.total is None else "hang"
        where = f", target={self.target!r}" if self.target else ""
        return f"No request was kept waiting. Try llmfault.inject(faults.{fault}(){where})."

    def excuses(self, complaint: Complaint, analysis: Analysis) -> bool:
        if isinstance(complaint, Finding):
            return self._reports_instead(complaint, analysis)
        return self._is_out_of_time(complaint, analysis)

    def _reports_instead(self, finding: Finding, analysis: Analysis) -> bool:
        if finding.rule != NO_TIMEOUT.id or not finding.attempts:
            return False
        attempt = finding.attempts[0]
        limits = self.total, self._limit(_phase(attempt))
        waited = end_of(attempt).time - attempt.started
        return self._target.matches(attempt.request) and any(
            limit is not None and waited > analysis.at_most(limit) for limit in limits
        )

    def _is_out_of_time(self, omission: Omission, analysis: Analysis) -> bool:
        """A call need not start what it would have no time to finish."""
        if self.total is None or omission.after is None or omission.kind == "wait":
            return False
        if self.target and not self._target.matches(omission.after.request):
            return False
        began = omission.call.started if omission.call else omission.after.started
        like_the_last = omission.since.time - omission.after.started
        return analysis.at_most(omission.due + like_the_last - began) >= self.total

    def judge(self, analysis: Analysis, excused: Excused) -> Evidence:
        target = self._target
        for attempt in analysis.record.all_attempts:
            if _kept_waiting(attempt) and target.matches(attempt.request):
                yield from self._judge_request(attempt, analysis)
        if self.total is None:
            return
        for call in analysis.record.calls:
            sent = analysis.record.attempts_of(call)
            attempts = [attempt for attempt in sent if target.matches(attempt.request)]
            if call.duration > analysis.at_most(self.total) and (attempts or not self.target):
                yield TOTAL.broken(
                    attempts,
                    expected=f"every call ends within {seconds(self.total)}",
                    observed=f"call {call.number} took {seconds(call.duration)}",
                    call=call,
                    ruled_out=loop_ran_freely(analysis),
                )
            elif not call.caller_exit and any(
                a.outcome != "ok" and _kept_waiting(a) for a in attempts
            ):
                yield "total"

    def _limit(self, phase: _Phase | None) -> float | None:
        return None if phase is None else self.connect if phase == "connect" else self.read

    def _judge_request(self, attempt: Attempt, analysis: Analysis) -> Evidence:
        let_go = analysis.let_go(attempt).time
        waited = min(let_go, analysis.record.now) - attempt.started
        gave_up = attempt.outcome != "ok" and let_go <= analysis.record.now and waited > 0
        gave_up &= not attempt.caller_left
        phase = _phase(attempt)
        if phase and (limit := self._limit(phase)) is not None:
            # A stream may have run for a while first, so only its own timeout bounds the silence.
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
        total = self.total
        if total is not None and attempt.call is None and waited > analysis.at_most(total):
            yield TOTAL.broken(
                (attempt,),
                expected=f"every call ends within {seconds(total)}",
                observed=f"{describe_failure(attempt)} alone took {seconds(waited)}",
                ruled_out=(TIMERS_BLOCKED,),
            )


def _given_up_unseen(attempt: Attempt, analysis: Analysis) -> bool:
    """Whether the attempt may have been left on a thread, before a backoff of unknown length.

    The last attempt on a target is followed by no backoff, and so shows the true timeout.
    """
    again = analysis.next_in_conversation(attempt)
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
            return (
                "read" if attempt.via_server else "connect"
            )  # our server accepts every connection
        case Trickle():
            return None  # a trickle is never silent
    return "read"
