"""Classes one rerun of a test: survived, failed cleanly, or a finding."""

import sys
from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from dataclasses import replace
from functools import partial

from pytest_llmfault import _reports, _specs
from pytest_llmfault._analysis.attempts import conversation_of, destination_of
from pytest_llmfault._analysis.wording import describe_error
from pytest_llmfault._model.code import Raised
from pytest_llmfault._model.events import Attempt, Call, Record
from pytest_llmfault._model.findings import Finding, Impact, is_at_least
from pytest_llmfault._model.observations import Observation
from pytest_llmfault._specs import Verdict
from pytest_llmfault._specs.defaults import retries
from pytest_llmfault._specs.defaults.behaviour import LOOP_BLOCKED, UNEXPECTED_ERROR
from pytest_llmfault._specs.defaults.endings import ASSERTION_FAILED
from pytest_llmfault._sweep.reruns import Rerun, TimedOut
from pytest_llmfault._sweep.results import Rating
from pytest_llmfault._sweep.returns import Returns, is_about_a_result
from pytest_llmfault._sweep.stacks import OwnCode
from pytest_llmfault._sweep.strikes import Strike

_ON_RETRIES = {rule.id for rule in retries.RULES}


class RerunJudge:
    """Judges the reruns of one test, beside its rerun without a fault."""

    def __init__(
        self, control: Rerun, own: OwnCode, ignore: Collection[str], fail_on: Impact | None
    ) -> None:
        self.returns = Returns(control, ignore)
        self._own, self._ignore, self._fail_on = own, ignore, fail_on
        self._sampled = _sampled_requests(control.record)
        # A passing test may break a rule on purpose, so what it does without our fault is excused.
        usual = self._on_traffic(control)
        if any(attempt.fault for attempt in control.record.attempts):
            usual += self.returns.judge(control)
        self._usual = {(finding.rule, finding.site) for finding in usual}
        self._usual |= {(UNEXPECTED_ERROR.id, error.site) for error in control.bugs}

    @property
    def excused(self) -> Hashable:
        """What it lets pass in this test. Two tests that agree on it are judged alike."""
        return frozenset(self._usual), frozenset(self._sampled)

    def __call__(self, rerun: Observation) -> Verdict:
        assert isinstance(rerun, Rerun)
        record = rerun.record
        # After an error that no provider raises, what the application did next is void.
        if not struck_attempt(rerun) or (rerun.harness_errors and not record.halt):
            return Verdict()
        found = self._on_traffic(rerun)
        # If the application raised later on, the damage did not pass for whole after all.
        if not record.halt and not rerun.application_raised:
            found += self.returns.judge(rerun)
        new = [self._levelled(each) for each in found if (each.rule, each.site) not in self._usual]
        return Verdict(new, [finding for finding in new if finding.level == "error"])

    def _levelled(self, finding: Finding) -> Finding:
        """A warning is an error to someone who has asked to fail on its impact."""
        is_asked_for = self._fail_on and is_at_least(finding.impact, self._fail_on)
        return replace(finding, level="error") if is_asked_for else finding

    def _on_traffic(self, rerun: Rerun) -> list[Finding]:
        excuses = partial(self._excuses, rerun=rerun)
        record = replace(rerun.record, control=self.returns.control)
        found = _specs.judge(record, (), ignore=self._ignore, excuses=excuses).findings
        if not record.halt and UNEXPECTED_ERROR.id not in self._ignore:
            found += _unexpected_errors(rerun)
        return found

    def _excuses(self, finding: Finding, rerun: Rerun) -> bool:
        if finding.rule == LOOP_BLOCKED.id:
            # An async test that calls a sync application blocks the loop by its own choice.
            return not rerun.application_is_async or self._own.holds(finding.site)
        if finding.rule in _ON_RETRIES:  # In best-of-three, the next sample looks like a retry.
            return _request_key(finding.attempts[0]) in self._sampled
        # A test's assertions are meant for a healthy run. `_unexpected_errors` reports the other
        # errors, once it has asked whose each is.
        return finding.rule in (UNEXPECTED_ERROR.id, ASSERTION_FAILED.id)


def record_to_show(rerun: Rerun, verdict: Verdict) -> Record:
    if any(map(is_about_a_result, verdict.findings)):
        return rerun.with_traced_calls()
    return rerun.record


def rate(rerun: Rerun, verdict: Verdict) -> tuple[Rating, str]:
    """How a faulted run went and, if it could not be judged, why not."""
    if not struck_attempt(rerun):
        return "not judged", "the request was not sent again"
    if rerun.harness_errors and not rerun.record.halt:
        if _ran_out_of_replies(rerun.record):
            return "failed cleanly", ""
        return "not judged", summary_of(rerun.harness_errors[0])
    if verdict.failures:
        return "finding", ""
    if stopped := next((error for error in rerun.raised if error.is_a(TimedOut)), None):
        return "not judged", stopped.message
    return "survived" if rerun.passed else "failed cleanly", ""


def struck_attempt(rerun: Rerun) -> Attempt | None:
    """The first request that met the sweep's fault."""
    if not (strike := Strike.of(rerun.scenario)):
        return None
    later = rerun.record.attempts[strike.request - 1 :]
    return next((attempt for attempt in later if attempt.fault == strike.fault), None)


def _sampled_requests(healthy: Record) -> set[Hashable]:
    """The requests that one call sends again after an answer, as in best-of-three."""
    answered = Counter(
        (attempt.call, attempt.invocation, _request_key(attempt))
        for attempt in healthy.attempts
        if attempt.outcome == "ok"
    )
    return {question for (_, _, question), times in answered.items() if times > 1}


def _unexpected_errors(rerun: Rerun) -> Iterator[Finding]:
    """Applies the rule on unexpected errors to each exception that the application raised."""
    record = rerun.record
    faulted = [attempt for attempt in record.attempts if attempt.fault][-1:]
    if not faulted:
        return
    for error in rerun.bugs:
        call: Call[None] = Call(
            number=1, name="test", started=0, ended=record.now, raised=error, end_order=sys.maxsize
        )
        alone = Record(events=(replace(faulted[0], number=1, call=None),), calls=(call,))
        for finding in _specs.judge(alone, ()).findings:
            if finding.rule == UNEXPECTED_ERROR.id:
                observed = describe_error(error)
                yield replace(finding, attempts=tuple(faulted), observed=observed, call=None)


def _request_key(attempt: Attempt) -> Hashable:
    return destination_of(attempt), conversation_of(attempt)


def _ran_out_of_replies(record: Record) -> bool:
    """Tells whether a cassette or a mock had no answer to a request."""
    return any(
        attempt.outcome == "cancelled" and attempt.status is None and attempt.source is None
        for attempt in record.attempts
    )


def summary_of(error: Raised) -> str:
    line = _reports.plain(error.message.strip().partition("\n")[0])
    return f"{error.name}: {line[:200]}".removesuffix(": ")
