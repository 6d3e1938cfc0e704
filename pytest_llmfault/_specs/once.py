"""The `Once` spec."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import final

from pytest_llmfault import faults
from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import fault_met
from pytest_llmfault._analysis.effects import Repeat, SideEffect, effect_of_request, find_repeats
from pytest_llmfault._analysis.wording import describe_failure
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.profiles import AppProfile
from pytest_llmfault._model.scenarios import Scenario
from pytest_llmfault._model.services import ServiceRequest, is_write
from pytest_llmfault._specs.rules import Rule
from pytest_llmfault._specs.spec import (
    DOWN,
    SETTLE,
    Evidence,
    Excused,
    Spec,
    inject_after,
    required_target,
)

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
                for fault in (replace(DOWN, times=model.attempts), faults.max_tokens()):
                    failure = inject_after(done, model, fault)
                    yield model.scenario("a request that fails after a write", failure, profile.ask)

    def how_to_exercise(self) -> str:
        return (
            "No call that wrote to it met a fault. Try llmfault.inject(faults.response_lost(),"
            f" target={self.target!r})."
        )

    def judge(self, analysis: Analysis, excused: Excused) -> Evidence:
        troubled = {attempt.call for attempt in analysis.record.all_attempts if fault_met(attempt)}
        troubled |= {run.call for run in analysis.record.tool_runs if run.fault}
        for writes in self._writes(analysis):
            repeats = [
                repeat for repeat in find_repeats(writes, analysis) if _is_in_one_call(repeat)
            ]
            if unsafe := [repeat for repeat in repeats if not self._is_under_one_key(repeat)]:
                yield self._finding(max(unsafe, key=lambda repeat: repeat.is_certain))
            elif repeats:
                yield "repeats a write under its key"
            elif writes[0].event.call in troubled:
                yield "does a write once"

    def _writes(self, analysis: Analysis) -> Iterable[list[SideEffect[Attempt]]]:
        """The writes that the target carried out, in one list for each call, method and path."""
        writes: dict[Hashable, list[SideEffect[Attempt]]] = defaultdict(list)
        target = self._target
        for attempt in analysis.record.all_attempts:
            if attempt.did_work and is_write(attempt.request) and target.matches(attempt.request):
                write = effect_of_request(attempt, self.key)
                writes[attempt.call, attempt.invocation, write.action].append(write)
        return writes.values()

    def _key_of(self, attempt: Attempt) -> object:
        request = _request(attempt)
        fields = request.body if isinstance(request.body, Mapping) else {}
        return request.headers.get(self.key) or fields.get(self.key) or request.query.get(self.key)

    def _is_under_one_key(self, repeat: Repeat[Attempt]) -> bool:
        key = self._key_of(repeat.first)
        return bool(key) and key == self._key_of(repeat.again)

    def _finding(self, repeat: Repeat[Attempt]) -> Finding:
        first, again = repeat.first, repeat.again
        has_key = self._key_of(first) or self._key_of(again)
        how = f"under another {self.key}" if has_key else f"with no {self.key}"
        observed = f"{describe_failure(first)} did it, and {again.label} did it again, {how}"
        return REPEATED.broken(
            (first, again),
            expected=f"{_request(first).line} is done once",
            observed=repeat.with_doubt(observed),
            level=repeat.level,
        )


def _is_in_one_call(repeat: Repeat[Attempt]) -> bool:
    """Without `run`, a write that follows a success may belong to the test's next call."""
    first = repeat.first
    return first.call is not None or bool(first.invocation or fault_met(first))


def _request(attempt: Attempt) -> ServiceRequest:
    assert isinstance(attempt.request, ServiceRequest)
    return attempt.request
