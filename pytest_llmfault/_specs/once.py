"""The `Once` spec."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from itertools import combinations
from typing import final

from pytest_llmfault import faults
from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import end_of, fault_met, has_other_ids
from pytest_llmfault._analysis.wording import describe_failure
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.scenarios import AppProfile, Scenario
from pytest_llmfault._model.services import ServiceRequest, is_write
from pytest_llmfault._specs.rules import Rule
from pytest_llmfault._specs.spec import DOWN, SETTLE, Evidence, Excused, Spec, required_target

REPEATED = Rule(
    "once-repeated",
    "A service carried the same write out twice.",
    "Make an idempotency key once, outside every retry, and send it with each try. If the service"
    " takes none, do not resend a write that may have arrived.",
    impact="high",
)


@final
@dataclass(frozen=True, repr=False)
class Once(Spec):
    """In one call, a write to `target` is done at most once, unless its repeats share a `key`.

    `key` names a header, or else a field of the body or the query. A write is any request but
    GET, HEAD, OPTIONS and TRACE.
    """

    target: str
    _: KW_ONLY
    key: str = "Idempotency-Key"

    rules = (REPEATED,)
    takes_services = True
    _positional = "target"

    def __post_init__(self) -> None:
        if not required_target(self.target).is_service:
            raise ValueError(
                f"target={self.target!r} must name a service, as 'service/refunds' does. For a"
                " tool, write specs.Tools(once=[...])."
            )
        if not isinstance(self.key, str) or not self.key:
            raise TypeError(f"key={self.key!r} must be the name of a header or a field.")

    def scenarios(self, profile: AppProfile) -> Iterator[Scenario]:
        """The default scenarios lose each write's reply. These make the repeat come later."""
        lost = faults.response_lost()
        for service in profile.matching(self.target):
            for script in ((replace(lost, times=2),), (lost, DOWN), (faults.latency(600),)):
                yield service.scenario(
                    "a write in doubt", service.inject(*script), profile.ask, SETTLE
                )
        for model in profile.endpoints:
            for done in range(model.turns):
                before = (faults.ok(times=done),) if done else ()
                for fault in (replace(DOWN, times=model.attempts), faults.max_tokens()):
                    failure = model.inject(*before, fault)
                    yield model.scenario("a request that fails after a write", failure, profile.ask)

    def how_to_exercise(self) -> str:
        return (
            "No call that wrote to it met a fault. Try llmfault.inject(faults.response_lost(),"
            f" target={self.target!r})."
        )

    def judge(self, analysis: Analysis, excused: Excused) -> Evidence:
        troubled = {each.call for each in analysis.all_attempts if fault_met(each)}
        troubled |= {run.call for run in analysis.record.tool_runs if run.fault}
        writes: dict[Hashable, list[Attempt]] = defaultdict(list)
        for attempt in analysis.record.attempts:
            request = _request(attempt)
            if attempt.did_work and is_write(request) and self._target.matches(request):
                writes[attempt.call, attempt.invocation, request.model, request.line] += [attempt]
        for alike in writes.values():
            repeats = [pair for pair in combinations(alike, 2) if self._repeats(*pair, analysis)]
            if unsafe := [pair for pair in repeats if not self._share_key(*pair)]:
                yield self._breach(*unsafe[0])
            elif repeats:
                yield "repeats a write under its key"
            elif alike[0].call in troubled:
                yield "does a write once"

    def _repeats(self, first: Attempt, later: Attempt, analysis: Analysis) -> bool:
        if first.call is None and not first.invocation and not fault_met(first):
            return False  # These may be two calls that the test made.
        if self._without_key(first) == self._without_key(later):
            return True
        # They may differ in a time or a UUID that is made for each try, or in the id of an order.
        if analysis.topic_of(first) != analysis.topic_of(later):
            return False
        if (once := analysis.is_one_request(first, later)) is not None:
            return once
        if not any(first in leg.attempts and later in leg.attempts for leg in analysis.legs):
            return False
        # A retry follows a pause that the failure caused. A paced batch pauses after each write.
        pause = later.started - end_of(first).time
        next_pause = analysis.moved_on(later).time - end_of(later).time
        is_paced = not fault_met(later) and abs(next_pause - pause) <= analysis.tolerance
        return not (is_paced and has_other_ids(first, later))

    def _key_of(self, attempt: Attempt) -> object:
        request = _request(attempt)
        fields = request.body if isinstance(request.body, Mapping) else {}
        return request.headers.get(self.key) or fields.get(self.key) or request.query.get(self.key)

    def _share_key(self, first: Attempt, later: Attempt) -> bool:
        return bool(self._key_of(first)) and self._key_of(first) == self._key_of(later)

    def _without_key(self, attempt: Attempt) -> list[object]:
        request = _request(attempt)
        return [
            {k: v for k, v in part.items() if k != self.key} if isinstance(part, Mapping) else part
            for part in (request.query, request.body)
        ]

    def _breach(self, first: Attempt, later: Attempt) -> Finding:
        has_key = self._key_of(first) or self._key_of(later)
        how = f"under another {self.key}" if has_key else f"with no {self.key}"
        return REPEATED.broken(
            (first, later),
            expected=f"{_request(first).line} is done once",
            observed=f"{describe_failure(first)} did it, and #{later.number} did it again, {how}",
        )


def _request(attempt: Attempt) -> ServiceRequest:
    assert isinstance(attempt.request, ServiceRequest)
    return attempt.request
