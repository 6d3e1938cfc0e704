"""One run of a harness, from entry to exit: a test, or one example or scenario of it."""

import inspect
import random
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from pytest_llmfault import _checks, _reports, _wire
from pytest_llmfault._harness import evidence
from pytest_llmfault._harness.calls import Caller
from pytest_llmfault._harness.options import Options
from pytest_llmfault._harness.reproduction import marker_lines
from pytest_llmfault._intercept import intercepting
from pytest_llmfault._model.errors import (
    Finding,
    HarnessError,
    NotExercised,
    Runaway,
    SpecViolation,
)
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.keys import dummy_keys
from pytest_llmfault._model.plans import Plan
from pytest_llmfault._model.project import projects
from pytest_llmfault._model.targets import Target
from pytest_llmfault._provider import Provider
from pytest_llmfault._provider.sites import application_site

if TYPE_CHECKING:
    from pytest_llmfault._cassette import Cassette

__tracebackhide__ = True


@lru_cache(maxsize=16)
def hosts_for(extra: tuple[tuple[str, str], ...]) -> _wire.Hosts:
    return _wire.Hosts(dict(extra))


class Simulation:
    def __init__(self, options: Options) -> None:
        self._options = options
        hosts = hosts_for(tuple(options.hosts.items()))
        self.provider = Provider(
            hosts=hosts,
            cassette=_open_cassette(options, hosts),
            upstream=options.upstream,
            virtual_time=options.virtual_time,
            seed=options.seed,
        )
        self.caller = Caller(self.provider)
        self.findings: list[Finding] = []
        self.coroutines: list[Any] = []  # of the harness's async methods
        self._plan_seed: int | None = None
        self._errors_raised = 0
        self._concluded = False
        self._passed = False
        self._exits = ExitStack()

    def start(self) -> None:
        with ExitStack() as exits:
            exits.enter_context(dummy_keys())
            exits.callback(random.setstate, random.getstate())
            random.seed(self._options.seed)
            # The clock stops leftover threads, which must still be intercepted until then.
            exits.enter_context(intercepting(self.provider))
            exits.enter_context(self.provider.clock)
            exits.callback(self.caller.close)
            self._exits = exits.pop_all()

    def on_stop(self, undo: Callable[[], object]) -> None:
        self._exits.callback(undo)

    def conclude(self, error: BaseException | None) -> None:
        """Fails for whatever the test's own body could not know about."""
        if self._concluded:
            return
        self._concluded = True
        if isinstance(error, KeyboardInterrupt):
            return
        self.raise_harness_errors(error)
        if error is None:
            self._require_awaited()
            self._require_fired()
            self._passed = True

    def abandon(self) -> None:
        """Gives up judging a run that has not been concluded."""
        self._concluded = True

    def stop(self) -> None:
        self.provider.invocations.forget()
        self._exits.close()
        if self._options.upstream != "synthetic":
            for observer in projects[-1].observers:
                observer(self.provider.record(), self.findings)
        if self._passed:
            self.raise_harness_errors()
            if self.provider.cassette and not self._options.parent_cassette:
                self.provider.cassette.save()

    def raise_harness_errors(self, raised: BaseException | None = None) -> None:
        errors = self.provider.errors
        fresh, self._errors_raised = errors[self._errors_raised :], len(errors)
        if not fresh or fresh[0] is raised:
            return
        error = fresh[0]
        if isinstance(error, Runaway):
            error.add_note(f"\n{_reports.timeline(self.provider.record())}")
        if isinstance(error, HarnessError):
            # What the application made of our error, or of being stopped, is only noise.
            raise error.with_traceback(None) from None
        raise error

    def follow(self, plan: Plan, targets: Sequence[Target]) -> None:
        self._plan_seed = plan.seed
        random.seed(plan.seed)
        for script, target in zip(plan.scripts, targets, strict=True):
            self.provider.schedule.add_script(script.faults, target, drawn=True)

    def reproduction(self) -> str:
        """The marker lines that stand for the drawn plan. Empty if the test drew none."""
        if self._plan_seed is None:
            return ""
        scripts = self.provider.schedule.drawn_as_fired()
        keywords = dict(self._options.marker_keywords)
        if self._plan_seed != self._options.seed:
            keywords["seed"] = self._plan_seed
        drawn = [fault for script in scripts for fault in script.faults]
        on_first_request = [attempt.fault for attempt in self.provider.journal.attempts[:1]]
        if drawn and (drawn != on_first_request or drawn[0].times not in (1, None)):
            # So that the same lines pass once the application gives up sooner.
            keywords["allow_unfired"] = True
        return marker_lines(scripts, keywords)

    def check(
        self,
        record: Record,
        specs: Sequence[_checks.Spec],
        *,
        answer: Callable[[Any], str] | None,
        strict: bool,
        ignore: Iterable[str],
    ) -> list[Finding]:
        project = projects[-1]
        ignore = (*ignore, *project.ignore)
        verdict = _checks.judge(record, specs, answer=answer, strict=strict, ignore=ignore)
        self.findings += verdict.findings
        if verdict.failures:
            text = _reports.violation_text(verdict.failures, record, self.reproduction())
            raise SpecViolation(text, verdict.failures)
        if project.on_warning:
            for finding in verdict.findings:
                project.on_warning(finding)
        self._require_exercised(record, specs, verdict.unexercised)
        return list(verdict.findings)

    def _require_exercised(
        self, record: Record, specs: Sequence[_checks.Spec], unexercised: dict[_checks.Spec, str]
    ) -> None:
        site = application_site()
        shown: dict[Hashable, str | None] = {}
        for index, spec in enumerate(specs):
            advice = unexercised.get(spec)
            shown[site, index] = advice and f"Nothing exercised {spec!r}. {advice}"
        if not specs:
            idle = f"check() had nothing to judge.\n{evidence.requests_seen(record)}"
            shown[site] = None if record.attempts or record.tool_runs else idle
        evidence.require(shown, of_any_example=True)

    def _require_awaited(self) -> None:
        for coroutine in self.coroutines:
            if inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED:
                coroutine.close()
                raise NotExercised(f"llmfault.{coroutine.__name__}(...) was never awaited.")

    def _require_fired(self) -> None:
        schedule = self.provider.schedule
        scripted = [] if self._options.allow_unfired else schedule.scripted()
        drew = self._plan_seed is not None
        if not drew:
            scripted = [entry for entry in scripted if entry.is_owed][:1]
            if not scripted:
                return
        record = self.provider.record()
        shown: dict[Hashable, str | None] = {
            str(entry): evidence.unfired(entry, record) if entry.is_owed else None
            for entry in scripted
        }
        if drew and projects[-1].evidence is not None and not self._options.allow_unfired:
            scripts = schedule.drawn_as_fired()
            fired = any(fault.kind != "ok" for script in scripts for fault in script.faults)
            idle = f"No drawn fault fired.\n{evidence.requests_seen(record)}"
            shown["drawn"] = None if fired else idle
        # A drawn fault may shadow a scripted one, or end the call before it.
        evidence.require(shown, of_any_example=drew)


def _open_cassette(options: Options, hosts: _wire.Hosts) -> "Cassette | None":
    if options.parent_cassette:
        return options.parent_cassette.fork()
    if options.cassette is None:
        return None
    from pytest_llmfault._cassette import Cassette

    record = projects[-1].record or options.record
    return Cassette(
        options.cassette, record=record, ignore_fields=options.ignore_fields, hosts=hosts
    )
