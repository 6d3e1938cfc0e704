"""Classes one rerun of a test: survived, failed cleanly, or a finding."""

import linecache
import sys
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pytest_llmfault import _checks, _reports
from pytest_llmfault._checks.analysis.attempts import conversation_of, destination_of
from pytest_llmfault._checks.defaults import retries
from pytest_llmfault._checks.defaults.conduct import LOOP_BLOCKED, UNEXPECTED_ERROR
from pytest_llmfault._checks.rules import Breach, count, describe_error
from pytest_llmfault._explore.sweep_results import Outcome, Place, Problem, code_of
from pytest_llmfault._explore.sweep_stacks import Stacks
from pytest_llmfault._model.errors import Runaway
from pytest_llmfault._model.events import Attempt, Call, Record, Site

_ON_RETRIES = {rule.id for rule in retries.RULES}


@dataclass(frozen=True)
class Rerun:
    """What happened in one rerun."""

    record: Record
    stacks: Stacks
    raised: Sequence[BaseException]  # by the test, its subtests and its fixtures
    harness_errors: Sequence[BaseException]

    @property
    def passed(self) -> bool:
        return not self.raised and not self.harness_errors

    @property
    def traffic(self) -> Counter[Hashable]:
        """Without the prompts, which may hold the time or a random id."""
        return Counter(
            (a.site, a.provider, a.model, a.api, a.fault and a.fault.kind)
            for a in self.record.attempts
        )

    @property
    def sampled(self) -> set[Hashable]:
        """The requests that one call sends again once answered, as in best-of-three."""
        answered = Counter(
            (attempt.call, attempt.invocation, _question(attempt))
            for attempt in self.record.attempts
            if attempt.outcome == "ok"
        )
        return {question for (_, _, question), times in answered.items() if times > 1}

    def place(self, site: Site | None) -> Place:
        own = self.stacks.own
        return Place.of(site or Site(str(own.module), 0, "a library's thread or task"), own.root)


class Verdict(NamedTuple):
    outcome: Outcome
    found: dict[Problem, Breach]
    reason: str = ""  # why it was not judged


class Judge:
    """Judges the reruns of one test, beside its rerun without a fault."""

    def __init__(self, control: Rerun, ignore: Collection[str]) -> None:
        self._ignore = ignore
        self._sampled = control.sampled
        self._explained: set[Hashable] = set()
        # What a passing test does without our fault, it may well do on purpose.
        self._usual = {(b.rule, b.site) for b in self._breaches(control)}

    def __call__(self, rerun: Rerun) -> Verdict:
        errors = rerun.harness_errors
        if errors and not isinstance(errors[0], Runaway):
            # The application met an error that no provider raises, so what it did next is void.
            if _ran_out_of_replies(rerun.record):
                return Verdict("failed cleanly", {})
            return Verdict("not judged", {}, summary_of(errors[0]))
        breaches = [b for b in self._breaches(rerun) if (b.rule, b.site) not in self._usual]
        problems = dict(self._problems(breaches, rerun))
        if any(not problem.is_warning for problem in problems):
            return Verdict("finding", problems)
        if stopped := next((e for e in rerun.raised if isinstance(e, TimedOut)), None):
            return Verdict("not judged", problems, str(stopped))
        return Verdict("survived" if rerun.passed else "failed cleanly", problems)

    def _breaches(self, rerun: Rerun) -> list[Breach]:
        findings = _checks.judge(rerun.record, (), ignore=self._ignore).findings
        found = [b for b in findings if isinstance(b, Breach) and self._is_sure(b, rerun.stacks)]
        attempts = rerun.record.attempts
        if not any(isinstance(error, Runaway) for error in rerun.harness_errors):
            found += _slips(rerun)
        elif not any(breach.level == "error" for breach in found):
            observed = f"{count(len(attempts), 'request')}, until the test was stopped"
            found.append(
                retries.RETRY_STORM.broken(attempts[-1:], expected="an end", observed=observed)
            )
        return [breach for breach in found if breach.rule not in self._ignore]

    def _is_sure(self, breach: Breach, stacks: Stacks) -> bool:
        if breach.rule == LOOP_BLOCKED.id:
            # An async test that calls a sync application blocks the loop by its own choice.
            return stacks.application_is_async and not stacks.own.holds(breach.site)
        if breach.rule in _ON_RETRIES:  # the next sample looks just like a retry
            return _question(breach.attempts[0]) not in self._sampled
        return breach.rule != UNEXPECTED_ERROR.id  # `_slips` first asks whose error it is

    def _problems(self, found: list[Breach], rerun: Rerun) -> Iterator[tuple[Problem, Breach]]:
        seen = set()
        for breach in found:
            site = breach.site
            problem = Problem(
                rule=breach.rule,
                place=rerun.place(site),
                error=breach.error if isinstance(breach, _Slip) else "",
                code=code_of(linecache.getline(site.file, site.line) if site else ""),
                is_warning=breach.level != "error",
            )
            if problem.bug in seen:
                continue
            seen.add(problem.bug)
            if not problem.is_warning and problem.bug not in self._explained:
                self._explained.add(problem.bug)
                text = _reports.violation_text([breach], rerun.record, "")
                problem = replace(problem, text=text.partition("\n\n")[2])
            yield problem, breach


class TimedOut(Exception):
    """Stands for whatever stopped a rerun that took too much real time."""


@dataclass(frozen=True)
class _Slip(Breach):
    error: str = ""


def _slips(rerun: Rerun) -> Iterator[Breach]:
    """The errors raised in the application that the rule on unexpected errors calls bugs."""
    record = rerun.record
    errors = [*rerun.raised, *(call.error for call in record.calls if call.error)]
    faulted = [attempt for attempt in record.attempts if attempt.fault][-1:]
    for error in _leaves(errors):
        if not faulted or not rerun.stacks.blames_application(error):
            continue
        call: Call[None] = Call(
            number=1, name="test", started=0, ended=record.now, error=error, end_order=sys.maxsize
        )
        alone = Record(attempts=(replace(faulted[0], number=1, call=None),), calls=(call,))
        for finding in _checks.judge(alone, ()).findings:
            if finding.rule == UNEXPECTED_ERROR.id:
                changes = {"attempts": tuple(faulted), "observed": describe_error(error)}
                fields: dict[str, Any] = {**vars(finding), **changes, "call": None}
                yield _Slip(**fields, error=type(error).__name__)


def _question(attempt: Attempt) -> Hashable:
    return destination_of(attempt), conversation_of(attempt)


def _leaves(errors: Iterable[BaseException]) -> Iterator[BaseException]:
    for error in errors:
        if isinstance(error, BaseExceptionGroup):
            yield from _leaves(error.exceptions)
        else:
            yield error


def _ran_out_of_replies(record: Record) -> bool:
    """Whether a cassette or a mock had no answer to a request."""
    return any(
        attempt.outcome == "cancelled" and attempt.status is None and attempt.source is None
        for attempt in record.attempts
    )


def summary_of(error: BaseException) -> str:
    line = _reports.plain(str(error).strip().partition("\n")[0])
    return f"{type(error).__name__}: {line[:200]}".removesuffix(": ")
