"""Classes one rerun of a test: survived, failed cleanly, or a finding."""

import linecache
import sys
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from pytest_llmfault import _reports, _specs
from pytest_llmfault._analysis.attempts import conversation_of, destination_of
from pytest_llmfault._analysis.wording import describe_error
from pytest_llmfault._model.events import Attempt, Call, Record, Site
from pytest_llmfault._model.findings import Finding, Impact, is_at_least, worst_first
from pytest_llmfault._reports.baseline import code_of
from pytest_llmfault._reports.findings import short_file
from pytest_llmfault._reports.known import callers_of, portable
from pytest_llmfault._safety.showing import message_of
from pytest_llmfault._specs.defaults import retries
from pytest_llmfault._specs.defaults.conduct import LOOP_BLOCKED, UNEXPECTED_ERROR, bug_in
from pytest_llmfault._specs.defaults.endings import ASSERTION_FAILED
from pytest_llmfault._sweep.results import Problem, Rating
from pytest_llmfault._sweep.returns import Returns, asking_entries
from pytest_llmfault._sweep.stacks import Stacks
from pytest_llmfault._sweep.tracing import Trace

_ON_RETRIES = {rule.id for rule in retries.RULES}


@dataclass(frozen=True)
class Rerun:
    """What happened in one rerun."""

    record: Record
    stacks: Stacks
    trace: Trace
    raised: Sequence[BaseException]  # The test, its subtests and its fixtures raised these.
    harness_errors: Sequence[BaseException]

    @property
    def passed(self) -> bool:
        return not self.raised and not self.harness_errors

    @property
    def traffic(self) -> Counter[Hashable]:
        """Counts the requests, and ignores their prompts, which may hold a time or a random id."""
        return Counter(
            (a.site, a.provider, a.model, a.api, a.fault and a.fault.kind)
            for a in self.record.attempts
        )

    @property
    def sampled(self) -> set[Hashable]:
        """Finds the requests that one call sends again after an answer, as in best-of-three."""
        answered = Counter(
            (attempt.call, attempt.invocation, _request_key(attempt))
            for attempt in self.record.attempts
            if attempt.outcome == "ok"
        )
        return {question for (_, _, question), times in answered.items() if times > 1}

    @property
    def bugs(self) -> list[BaseException]:
        """The application's errors that point to a bug, even if a test's client caught them."""
        caught = [call.error for call in self.record.calls]
        caught += (entry.error for entry in asking_entries(self.record, self.trace))
        errors = _leaves([*self.raised, *(error for error in caught if error is not None)])
        found = {id(bug): bug for bug in map(bug_in, errors) if bug}
        return list(filter(self.stacks.blames_application, found.values()))

    def place(self, site: Site | None) -> Site:
        own = self.stacks.own
        return portable(site or Site(str(own.module), 0, "a library's thread or task"), own.root)


class Judgement(NamedTuple):
    outcome: Rating
    found: dict[Problem, Finding]
    record: Record
    reason: str = ""  # This says why the run was not judged.


class Judge:
    """Judges the reruns of one test, beside its rerun without a fault."""

    def __init__(self, control: Rerun, ignore: Collection[str], fail_on: Impact | None) -> None:
        self._ignore, self._fail_on = ignore, fail_on
        self._control = control.record
        self._sampled = control.sampled
        self._returns = Returns(control.record, control.trace, ignore)
        # A passing test may break a rule on purpose, so what it does without our fault is excused.
        self._usual = {(b.rule, b.site) for b in self._breaches(control)}
        self._usual |= {(UNEXPECTED_ERROR.id, control.record.raised_at(e)) for e in control.bugs}
        if any(attempt.fault for attempt in control.record.attempts):
            _, on_results = self._returns.judge(control.record, control.trace)
            self._usual |= {(b.rule, b.site) for b in on_results}

    def compare_controls(self, other: Rerun) -> None:
        self._returns.compare_controls(other.record, other.trace)

    def __call__(self, rerun: Rerun) -> Judgement:
        record, errors = rerun.record, rerun.harness_errors
        if errors and not record.halt:
            # The application met an error that no provider raises, so what it did next is void.
            if _ran_out_of_replies(record):
                return Judgement("failed cleanly", {}, record)
            return Judgement("not judged", {}, record, summary_of(errors[0]))
        breaches = self._breaches(rerun)
        # If the application raised later on, the damage did not pass for whole after all.
        if not record.halt and not any(map(rerun.stacks.blames_application, _leaves(rerun.raised))):
            with_calls, on_results = self._returns.judge(record, rerun.trace)
            record = with_calls if on_results else record
            breaches += on_results
        new = [self._levelled(b) for b in breaches if (b.rule, b.site) not in self._usual]
        problems = _problems(new, rerun)
        if any(not problem.is_warning for problem in problems):
            return Judgement("finding", problems, record)
        if stopped := next((e for e in rerun.raised if isinstance(e, TimedOut)), None):
            return Judgement("not judged", problems, record, str(stopped))
        return Judgement("survived" if rerun.passed else "failed cleanly", problems, record)

    def _levelled(self, breach: Finding) -> Finding:
        """A warning is an error to someone who has asked to fail on its impact."""
        is_asked_for = self._fail_on and is_at_least(breach.impact, self._fail_on)
        return replace(breach, level="error") if is_asked_for else breach

    def _breaches(self, rerun: Rerun) -> list[Finding]:
        excuses = partial(self._excuses, stacks=rerun.stacks)
        record = replace(rerun.record, control=self._control)
        found = _specs.judge(record, (), ignore=self._ignore, excuses=excuses).findings
        if not record.halt and UNEXPECTED_ERROR.id not in self._ignore:
            found += _unexpected_errors(rerun)
        return found

    def _excuses(self, breach: Finding, stacks: Stacks) -> bool:
        if breach.rule == LOOP_BLOCKED.id:
            # An async test that calls a sync application blocks the loop by its own choice.
            return not stacks.application_is_async or stacks.own.holds(breach.site)
        if breach.rule in _ON_RETRIES:  # In best-of-three, the next sample looks like a retry.
            return _request_key(breach.attempts[0]) in self._sampled
        # A test's assertions are meant for a healthy run. `_unexpected_errors` reports the other
        # errors, once it has asked whose each is.
        return breach.rule in (UNEXPECTED_ERROR.id, ASSERTION_FAILED.id)


def _problems(found: list[Finding], rerun: Rerun) -> dict[Problem, Finding]:
    problems: dict[Hashable, tuple[Problem, Finding]] = {}
    for breach in sorted(found, key=worst_first):
        site, at = breach.site, breach.at
        problem = Problem(
            rule=breach.rule,
            place=rerun.place(site),
            error=breach.error,
            code=code_of(linecache.getline(site.file, site.line) if site else ""),
            is_warning=breach.level != "error",
            impact=breach.impact,
            owner=breach.owner,
            callers=callers_of(breach, rerun.stacks.own.root, rerun.stacks.own.holds),
            at=at and at._replace(file=short_file(at.file, str(rerun.stacks.own.root))),
        )
        problems.setdefault((problem.bug, problem.callers), (problem, breach))
    return dict(problems.values())


class TimedOut(Exception):
    """Stands for whatever stopped a rerun that took too much real time."""


def _unexpected_errors(rerun: Rerun) -> Iterator[Finding]:
    """Applies the rule on unexpected errors to each exception that the application raised."""
    record = rerun.record
    faulted = [attempt for attempt in record.attempts if attempt.fault][-1:]
    for error in rerun.bugs if faulted else ():
        call: Call[None] = Call(
            number=1, name="test", started=0, ended=record.now, error=error, end_order=sys.maxsize
        )
        attempt = replace(faulted[0], number=1, call=None)
        alone = Record(
            attempts=(attempt,),
            calls=(call,),
            raised_at=record.raised_at,
            raised_through=record.raised_through,
        )
        for finding in _specs.judge(alone, ()).findings:
            if finding.rule == UNEXPECTED_ERROR.id:
                observed = describe_error(error)
                yield replace(finding, attempts=tuple(faulted), observed=observed, call=None)


def _request_key(attempt: Attempt) -> Hashable:
    return destination_of(attempt), conversation_of(attempt)


def _leaves(errors: Iterable[BaseException]) -> Iterator[BaseException]:
    for error in errors:
        if isinstance(error, BaseExceptionGroup):
            yield from _leaves(error.exceptions)
        else:
            yield error


def _ran_out_of_replies(record: Record) -> bool:
    """Tells whether a cassette or a mock had no answer to a request."""
    return any(
        attempt.outcome == "cancelled" and attempt.status is None and attempt.source is None
        for attempt in record.attempts
    )


def summary_of(error: BaseException) -> str:
    line = _reports.plain(message_of(error).strip().partition("\n")[0])
    return f"{type(error).__name__}: {line[:200]}".removesuffix(": ")
