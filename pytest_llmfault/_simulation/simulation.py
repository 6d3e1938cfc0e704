"""One run, from start to stop: a test, or one example or scenario of it."""

import inspect
import math
import random
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pytest_llmfault import _reports, _specs, _wire
from pytest_llmfault._model.errors import HarnessError, NotExercised, SpecViolation
from pytest_llmfault._model.events import Call, Record
from pytest_llmfault._model.faults import Fault, has_trait
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.plans import Plan
from pytest_llmfault._model.targets import TOOL, Target
from pytest_llmfault._provider import Provider
from pytest_llmfault._provider.outside import Confinement
from pytest_llmfault._provider.recorder import Recorder
from pytest_llmfault._reports import printing
from pytest_llmfault._reports.findings import explain
from pytest_llmfault._reports.source import SourceWriter
from pytest_llmfault._simulation import evidence
from pytest_llmfault._simulation.calls import Caller
from pytest_llmfault._simulation.keys import dummy_keys
from pytest_llmfault._simulation.project import Project
from pytest_llmfault._specs.defaults.requests import INVALID_REQUEST
from pytest_llmfault._transports import intercepting, programs
from pytest_llmfault._workspace import Workspace

if TYPE_CHECKING:
    from pytest_llmfault._cassette import Cassette

__tracebackhide__ = True


@dataclass(frozen=True, kw_only=True)
class Options:
    cassette: Path | None = None
    record: str = "none"
    ignore_fields: tuple[str | re.Pattern[str], ...] = ()
    upstream: str = "auto"  # "synthetic" is for our own requests, and asks none of the test's mocks
    virtual_time: bool = True
    seed: int = 0
    allow_unfired: bool = False
    advises_test: bool = True  # `llmfault serve` has no test to change, and turns this off.
    ignore: tuple[str, ...] = ()  # The rules that an explorer will ignore, beside the project's.
    # The provider lets requests with these defects pass, since a baseline has accepted them.
    tolerated_defects: tuple[str, ...] = ()
    hosts: Mapping[str, str] = field(default_factory=dict)
    is_scenario: bool = False  # an explorer judges it, and not the test
    # A nested simulation takes the keys as its parent has them, less any that were taken away.
    fills_keys: bool = True
    # A nested simulation shares its parent's cassette, so that a recording is paid for once.
    parent_cassette: "Cassette | None" = None
    # The marker that replaces a drawn plan must repeat the keywords of the one that drew it.
    marker_keywords: Mapping[str, object] = field(default_factory=dict)


class MethodCall(NamedTuple):
    """A call of an `LLMFault` method, for a printed reproduction to repeat."""

    method: str
    args: tuple[Any, ...]
    keywords: dict[str, Any]

    def printed(self, source: SourceWriter) -> str:
        numbered = enumerate(self.args, 1)
        arguments = [source.write(each, f"{self.method}_{n}") for n, each in numbered]
        arguments += (
            f"{k}={source.write(v, k)}" for k, v in self.keywords.items() if v or _is_reply(k, v)
        )
        return printing.call(f"llmfault.{self.method}", arguments)


def _is_reply(keyword: str, value: object) -> bool:
    """An empty reply is a reply, while any other empty keyword is its default."""
    return keyword == "reply" and value is not None


SetupStep = Callable[["Simulation"], object]


@lru_cache(maxsize=16)
def hosts_for(extra: tuple[tuple[str, str], ...]) -> _wire.Hosts:
    return _wire.Hosts(dict(extra))


class Simulation:
    """Can be set up before it is started, read after it is stopped, and started again."""

    def __init__(
        self,
        options: Options,
        project: Project,
        make_harness: SetupStep = lambda simulation: simulation,
    ) -> None:
        """`make_harness` wraps a simulation in the `LLMFault` that a user's factory is given."""
        self.make_harness = make_harness
        self.options = options
        self.project = project
        self.hosts = hosts_for(tuple(options.hosts.items()))
        self.is_active = False
        self.has_nested = False
        # Nested simulations repeat the replies, limits and tools kept here, and none of the faults.
        self.shared_setup: tuple[tuple[SetupStep, MethodCall], ...] = ()
        self._setup: tuple[SetupStep, ...] = ()
        self._provider: Provider | None = None

    @property
    def provider(self) -> Provider:
        if self._provider is None:
            raise RuntimeError("This LLMFault has not been entered: use it in a `with` block.")
        return self._provider

    @property
    def has_started(self) -> bool:
        return self._provider is not None

    def start(self) -> None:
        options = self.options
        provider = self._provider = Provider(
            hosts=self.hosts,
            cassette=self._open_cassette(),
            upstream=options.upstream,
            virtual_time=options.virtual_time,
            seed=options.seed,
            refuses_invalid=INVALID_REQUEST.id not in (*options.ignore, *self.project.ignore),
            tolerated_defects=options.tolerated_defects,
            root=self.project.root,
            confinement=self.project.confinement,
        )
        self.recorder = Recorder(provider.journal)
        self.caller = Caller(provider, self.recorder)
        self.coroutines: list[Any] = []  # those that the harness's async methods returned
        self._findings: list[Finding] = []
        self._plan_seed: int | None = None
        self._errors_raised = 0
        self._concluded = self._passed = False
        with ExitStack() as exits:
            self._exits = exits
            # Files are restored last, when the clock has stopped the threads that write them.
            self._file_protection = exits.enter_context(ExitStack())
            if options.fills_keys:
                exits.enter_context(dummy_keys(cloud=not provider.may_go_live))
            exits.callback(random.setstate, random.getstate())
            random.seed(options.seed)
            # The clock stops leftover threads, which must still be intercepted until then.
            exits.enter_context(intercepting(provider))
            if self.project.confinement:
                programs.install()
            exits.enter_context(provider.clock)
            exits.enter_context(self.recorder)
            exits.callback(self.caller.close)
            for step in self._setup:
                step(self)
            self._exits = exits.pop_all()
        self.is_active = True

    def on_stop(self, undo: Callable[[], object]) -> None:
        self._exits.callback(undo)

    def protect_files(self) -> None:
        """Whatever is changed from now on is restored when the run stops."""
        self._file_protection.enter_context(Workspace())

    def mark_repeated(self) -> None:
        """This is one of an explorer's hundreds of runs, and must not do what cannot be undone."""
        programs.install()
        self.provider.outside.is_repeated = True

    def confine(self, confinement: Confinement) -> None:
        programs.install()
        self.provider.outside.confinement = confinement

    def conclude(self, error: BaseException | None) -> None:
        """Fails for whatever the test's own body could not know about. Only the first call does."""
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

    def stop(self) -> None:
        """Ends the run. One that was never concluded is not judged."""
        self.is_active, self._setup = False, ()
        self.provider.invocations.forget()
        self._exits.close()
        if self.options.upstream != "synthetic":
            self.project.listener.run_ended(self.provider.record(), self._findings)
        if self._passed:
            self.raise_harness_errors()
            if self.provider.cassette and not self.options.parent_cassette:
                self.provider.cassette.save()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.conclude(error)
        finally:
            self.stop()

    def nested(
        self, seed: int, ignore: tuple[str, ...] = (), tolerated_defects: tuple[str, ...] = ()
    ) -> "Simulation":
        """A simulation for one scenario, with this one's options and shared setup."""
        self.has_nested = True
        cassette = self.provider.cassette if self.is_active else None
        options = replace(
            self.options,
            seed=seed,
            ignore=ignore,
            tolerated_defects=tolerated_defects,
            allow_unfired=True,
            is_scenario=True,
            fills_keys=not self.is_active,
            parent_cassette=cassette,
        )
        nested = Simulation(options, self.project, self.make_harness)
        nested.shared_setup = self.shared_setup
        nested._setup = tuple(step for step, _ in self.shared_setup)
        return nested

    def checkpoint(self) -> Callable[[], None]:
        """A function that starts the run afresh, with just what has been set up by now."""
        saved = self._setup, self.shared_setup

        def restart() -> None:
            self.stop()
            self._setup, self.shared_setup = saved
            self.start()

        return restart

    def set_up(self, step: SetupStep, shared: MethodCall | None = None) -> None:
        """Takes a step now, or at the start. Nested simulations repeat a `shared` one."""
        if self.is_active:
            with self.provider.lock:
                step(self)
        self._setup += (step,)
        if shared:
            self.shared_setup += ((step, shared),)

    def target(self, text: str | None) -> Target:
        target = Target.parse(text)
        target.check_provider({*self.hosts.providers, TOOL})
        return target

    def inject(self, script: Sequence[Fault], target: Target) -> None:
        if script:
            self._plan_failure(lambda run: run.provider.schedule.add_script(script, target))

    def outage(
        self,
        fault: Fault,
        target: Target,
        start: float = 0,
        duration: float | None = None,
        rate: float = 1,
    ) -> None:
        def step(run: Simulation) -> None:
            begin = round(run.provider.clock.now + start, 9)
            end = math.inf if duration is None else round(begin + duration, 9)
            run.provider.schedule.add_outage(fault, target, begin, end, rate)

        self._plan_failure(step)

    def heal(self, target: Target) -> None:
        self.set_up(lambda run: run.provider.schedule.heal(target, run.provider.clock.now))
        if target == Target.parse(None):
            self.set_up(lambda run: run.caller.cancels.forget())

    def cancel(self, after: float) -> None:
        """The caller of the next call goes away, `after` seconds into it."""
        self._plan_failure(lambda run: run.caller.cancels.add(after))

    def follow(self, plan: Plan, target: str | None) -> None:
        targets = [self.target(script.target or target) for script in plan.scripts]

        def step(run: Simulation) -> None:
            run._plan_seed = plan.seed
            random.seed(plan.seed)
            for script, aim in zip(plan.scripts, targets, strict=True):
                run.provider.schedule.add_script(script.faults, aim, drawn=True)

        self._plan_failure(step)

    def _plan_failure(self, step: SetupStep) -> None:
        self.set_up(step)
        self.set_up(lambda run: run.recorder.expect_failures())

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Call[Any]:
        call = self.caller.run(fn, args, kwargs)
        self.raise_harness_errors()
        return call

    async def arun(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Call[Any]:
        call = await self.caller.arun(fn, args, kwargs)
        self.raise_harness_errors()
        return call

    def raise_harness_errors(self, raised: BaseException | None = None) -> None:
        errors = self.provider.errors
        fresh, self._errors_raised = errors[self._errors_raised :], len(errors)
        if not fresh or fresh[0] is raised:
            return
        error = fresh[0]
        if (record := self.provider.record()).halt and not self.options.is_scenario:
            error.add_note(f"\n{explain(_specs.judge(record, ()).failures, record)}")
        if isinstance(error, HarnessError):
            # What the application made of our error, or of being stopped, is only noise.
            raise error.with_traceback(None) from None
        raise error

    def reproduction(self) -> str:
        """The marker lines that stand for the drawn plan. Empty if the test drew none."""
        if self._plan_seed is None:
            return ""
        scripts = self.provider.schedule.drawn_as_fired()
        keywords = dict(self.options.marker_keywords)
        if self._plan_seed != self.options.seed:
            keywords["seed"] = self._plan_seed
        drawn = [fault for script in scripts for fault in script.faults]
        on_first_request = [attempt.fault for attempt in self.provider.journal.attempts[:1]]
        if drawn and (drawn != on_first_request or drawn[0].times not in (1, None)):
            # The same lines must still pass once the application gives up sooner.
            keywords["allow_unfired"] = True
        return printing.markers(scripts, keywords)

    def check(self, record: Record, policy: _specs.Policy) -> list[Finding]:
        self.recorder.pause_if_idle()  # Judging under a trace function would be slow.
        verdict = policy.ignoring(self.project.ignore).judge(record)
        if known := self.project.known:
            known.note_search("check")
            verdict = verdict.without(lambda finding: known.accepts("check", record, finding))
        self._findings += verdict.findings
        if verdict.failures:
            text = _reports.violation_text(verdict.failures, record, self.reproduction())
            raise SpecViolation(text, verdict.failures)
        for finding in verdict.findings:
            self.project.listener.warned(finding)
        site = self.provider.sources.current_site()
        shown: dict[Hashable, str | None] = {}
        for index, spec in enumerate(policy.specs):
            advice = verdict.unexercised.get(repr(spec))
            shown[site, index] = advice and f"Nothing exercised {spec!r}. {advice}"
        if not policy.specs:
            idle = f"check() had nothing to judge.\n{evidence.requests_seen(record)}"
            shown[site] = None if record.all_attempts or record.tool_runs else idle
        if not self.project.listener.defers(shown):
            evidence.require(shown)
        return list(verdict.findings)

    def _require_awaited(self) -> None:
        for coroutine in self.coroutines:
            if inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED:
                coroutine.close()
                raise NotExercised(f"llmfault.{coroutine.__name__}(...) was never awaited.")

    def _require_fired(self) -> None:
        if self.options.allow_unfired:
            return
        schedule = self.provider.schedule
        scripted, drew = schedule.scripted(), self._plan_seed is not None
        cancels = self.caller.cancels.asked
        if not drew:
            scripted = [entry for entry in scripted if entry.is_owed][:1]
            if not scripted and not cancels:
                return
        record, advises = self.provider.record(), self.options.advises_test
        shown: dict[Hashable, str | None] = {
            str(entry): evidence.unfired(entry, record, advises) if entry.is_owed else None
            for entry in scripted
        }
        for index, cancel in enumerate(cancels):
            shown["cancel", index] = cancel.missed and evidence.unstruck(cancel)
        drawn = (fault for script in schedule.drawn_as_fired() for fault in script.faults)
        fired = any(not has_trait(fault, "passes") for fault in drawn)
        idle = None if fired else f"No drawn fault fired.\n{evidence.requests_seen(record)}"
        # A drawn fault may shadow a scripted one, so it is enough if any example fires it.
        if not (drew and self.project.listener.defers({**shown, "drawn": idle})):
            evidence.require(shown)

    def _open_cassette(self) -> "Cassette | None":
        options = self.options
        if options.parent_cassette:
            return options.parent_cassette.rewound()
        if options.cassette is None:
            return None
        from pytest_llmfault._cassette import Cassette

        record = self.project.record or options.record
        return Cassette(
            options.cassette, record=record, ignore_fields=options.ignore_fields, hosts=self.hosts
        )
