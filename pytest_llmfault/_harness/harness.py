"""`LLMFault`: the one object that a test talks to."""

from __future__ import annotations

import glob
import os
import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, final, overload

from pytest_llmfault._checks import Spec
from pytest_llmfault._checks.metrics import Metrics, measure
from pytest_llmfault._clock import Clock
from pytest_llmfault._harness import arrangements, tools
from pytest_llmfault._harness.arrangements import Arrange, Arrangements, MethodCall
from pytest_llmfault._harness.history import History
from pytest_llmfault._harness.load import check_load, drive
from pytest_llmfault._harness.options import Options
from pytest_llmfault._harness.sdk_errors import raised_for, sdk_errors
from pytest_llmfault._harness.simulation import Simulation, hosts_for
from pytest_llmfault._harness.slips import for_the_test, must_be_awaited
from pytest_llmfault._intercept.patches import active_provider
from pytest_llmfault._model.catalogue import as_fault
from pytest_llmfault._model.errors import Finding
from pytest_llmfault._model.events import Call, Record
from pytest_llmfault._model.faults import Crash, Fault
from pytest_llmfault._model.plans import Plan
from pytest_llmfault._model.project import RECORD_MODES, projects
from pytest_llmfault._model.targets import TOOL, Target
from pytest_llmfault._model.validation import check_choice, check_count
from pytest_llmfault._provider.replies import GivenReply, as_reply

if TYPE_CHECKING:
    import hypothesis

    from pytest_llmfault._explore.coverage import Coverage
    from pytest_llmfault._harness.serving import Served

__tracebackhide__ = True

T = TypeVar("T")


@final
class LLMFault:
    """While entered, answers the process's LLM requests and simulates its time.

    `cassette` names a vcrpy file to replay, `record` says when to add to it, and `ignore_fields`
    which parts of a request may differ from its recording. `upstream="live"` takes healthy
    replies from the real provider. `seed` seeds `random`. Unless `allow_unfired`, a fault that
    never fired fails the test.
    """

    def __init__(
        self,
        *,
        cassette: str | os.PathLike[str] | None = None,
        record: str = "none",
        ignore_fields: Sequence[str | re.Pattern[str]] = (),
        upstream: str = "auto",
        virtual_time: bool = True,
        seed: int = 0,
        allow_unfired: bool = False,
    ) -> None:
        check_choice("record mode", record, RECORD_MODES)
        check_choice("upstream", upstream, ("auto", "live"))
        check_count("seed", seed, minimum=0)
        if cassette is None and (record != "none" or ignore_fields):
            raise ValueError("record= and ignore_fields= need a cassette=.")
        self._options = Options(
            cassette=None if cassette is None else Path(cassette).absolute(),
            record=record,
            ignore_fields=_as_tuple(ignore_fields),
            upstream=upstream,
            virtual_time=virtual_time,
            seed=seed,
            allow_unfired=allow_unfired,
            hosts=projects[-1].hosts,
        )
        self._current: Simulation | None = None
        self._is_active = False
        self._has_forked = False
        self._arrangements = Arrangements()

    def __repr__(self) -> str:
        return f"<LLMFault, {'active' if self._is_active else 'not active'}>"

    def __enter__(self) -> Self:
        if self._is_active:
            raise RuntimeError("This LLMFault is active already; the fixture enters it for you.")
        simulation = Simulation(self._options)
        simulation.provider.invocations.test_code = sys._getframe(1).f_code
        simulation.start()
        try:
            for arrange in self._arrangements.on_entry:
                arrange(simulation)
        except BaseException:
            simulation.stop()
            raise
        self._current, self._is_active = simulation, True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._is_active = False
        self._arrangements = replace(self._arrangements, on_entry=())
        try:
            self._simulation.conclude(error)
        finally:
            self._simulation.stop()

    def inject(self, *faults: Fault | str | Plan, target: str | None = None) -> None:
        """Appends a script: one entry for each matching request, the SDK's retries included."""
        aim = self._target(target)
        script: list[Fault] = []
        for entry in faults:
            if isinstance(entry, Plan):
                self._add_script(script, aim)
                script = []
                self._follow(entry, target)
            else:
                script.append(as_fault(entry))
        self._add_script(script, aim)

    def outage(
        self,
        fault: Fault | str = "unavailable",
        *,
        target: str | None = None,
        start: float = 0,
        duration: float | None = None,
        rate: float = 1,
    ) -> None:
        """Fails the matching requests, or a seeded share of them, from `start` seconds from now."""
        aim = self._target(target)
        self._arrange(arrangements.outage(as_fault(fault), aim, start, duration, rate))

    def simulate(
        self,
        *,
        target: str | None = None,
        latency: float = 0,
        rpm: int | None = None,
        tpm: int | None = None,
        context_window: int | None = None,
    ) -> None:
        """Makes the healthy provider take time, and refuse what is over its limits.

        `rpm` and `tpm` count the requests and input tokens of the last minute, over all of
        `target` together.
        """
        limits = {"rpm": rpm, "tpm": tpm, "context_window": context_window}
        self._arrange(
            arrangements.capacity(self._target(target), latency, **limits),
            MethodCall("simulate", (), {"target": target, "latency": latency, **limits}),
        )

    def heal(self, target: str | None = None) -> None:
        """Drops the pending scripts and outages, or lets `target` off them."""
        aim = self._target(target)
        self._arrange(lambda simulation: simulation.provider.schedule.heal(aim))

    def reply(self, *replies: GivenReply, target: str | None = None) -> None:
        """Sets the healthy replies, in order, the last repeating.

        Each is text, a dict (sent as JSON), a `ToolCall`, a list of them, or a function of the
        `Request` that returns one of these.
        """
        aim = self._target(target)
        if not replies:
            raise TypeError("reply() needs at least one reply.")
        for given in replies:
            if not callable(given):
                as_reply(given)
        self._arrange(
            lambda simulation: simulation.provider.replies.set(replies, aim),
            MethodCall("reply", replies, {"target": target}),
        )

    @overload
    def tool(self, tool: str, *faults: Fault | str, name: str | None = None) -> Any: ...
    @overload
    def tool(self, tool: T, *faults: Fault | str, name: str | None = None) -> T: ...
    def tool(self, tool: Any, *faults: Fault | str, name: str | None = None) -> Any:
        """Records a tool's runs, and gives them a script of faults.

        A function comes back wrapped. A dotted path or a framework's tool object is patched in
        place, for as long as the harness is active.
        """
        found = tools.resolve(tool, name)
        script = [as_fault(fault) for fault in faults]
        if patch := found.patch:
            # Inside `make_app` a scenario is running, whose reproduction calls `make_app` again.
            in_scenario = self._is_active and active_provider() is not self._simulation.provider
            call = None if in_scenario else MethodCall("tool", (tool,), {"name": name})
            self._arrange(lambda simulation: simulation.on_stop(patch()), call)
        self._add_script(script, Target(TOOL, glob.escape(found.name)))
        return found.handle

    @overload
    def run(
        self, fn: Callable[..., Iterator[T] | AsyncIterator[T]], /, *args: Any, **kwargs: Any
    ) -> Call[list[T]]: ...
    @overload
    def run(self, fn: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> Call[T]: ...
    @overload
    def run(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Call[T]: ...
    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Call[Any]:
        """Calls the application once, sync or async, and captures its result or exception.

        A returned iterator is drained to a list.
        """
        simulation = self._active
        call = simulation.caller.run(fn, args, kwargs)
        simulation.raise_harness_errors()
        return for_the_test(call)

    @must_be_awaited
    async def arun(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Call[Any]:
        """`run`, on the running event loop."""
        simulation = self._active
        call = await simulation.caller.arun(fn, args, kwargs)
        simulation.raise_harness_errors()
        return for_the_test(call)

    def load(
        self, ask: Callable[[str], Any], *, clients: int, calls: int = 1, ramp: float = 0
    ) -> Metrics:
        """Has `clients` callers, who arrive over `ramp` seconds, each `ask` `calls` prompts."""
        check_load(ask, clients, calls, ramp)
        simulation = self._active
        try:
            simulation.caller.complete(lambda: drive(simulation, ask, clients, calls, ramp), "load")
        finally:
            simulation.raise_harness_errors()
        return self._metrics_of_load()

    @must_be_awaited
    async def aload(
        self, ask: Callable[[str], Any], *, clients: int, calls: int = 1, ramp: float = 0
    ) -> Metrics:
        """`load`, on the running event loop."""
        check_load(ask, clients, calls, ramp)
        await drive(self._active, ask, clients, calls, ramp)
        return self._metrics_of_load()

    def serve(self) -> AbstractContextManager[Served]:
        """Puts this provider behind a loopback socket. The rest of the test runs in real time."""
        from pytest_llmfault._harness.serving import serving

        return serving(self._active)

    def check(
        self,
        *specs: Spec,
        answer: Callable[[Any], str] | None = None,
        strict: bool = False,
        ignore: Iterable[str] = (),
    ) -> list[Finding]:
        """Judges the history so far by the specs and the default rules. Returns the warnings.

        `answer` gives the text that a user would see of a call's result. `strict` fails on
        warnings too, and `ignore` takes rule ids.
        """
        simulation = self._simulation
        simulation.raise_harness_errors()
        return simulation.check(
            self._record(specs), specs, answer=answer, strict=strict, ignore=_as_tuple(ignore)
        )

    def verify(
        self,
        make_app: Callable[[], Callable[[str], Any]],
        *specs: Spec,
        prompts: Sequence[str] | None = None,
        settings: hypothesis.settings | None = None,
        answer: Callable[[Any], str] | None = None,
        strict: bool = False,
        ignore: Iterable[str] = (),
    ) -> Coverage:
        """Finds the smallest scenarios that break the specs. Returns what it covered.

        `make_app()` builds fresh state and returns `ask(prompt)`, sync or async. Each scenario is
        judged as by `check`.
        """
        from pytest_llmfault._explore.session import Policy
        from pytest_llmfault._explore.verify import verify

        policy = Policy(specs, answer, strict, _as_tuple(ignore))
        return verify(self, make_app, policy, prompts, settings)

    @must_be_awaited
    async def averify(
        self,
        make_app: Callable[[], Any],
        *specs: Spec,
        prompts: Sequence[str] | None = None,
        settings: hypothesis.settings | None = None,
        answer: Callable[[Any], str] | None = None,
        strict: bool = False,
        ignore: Iterable[str] = (),
    ) -> Coverage:
        """`verify`, on the running event loop."""
        from pytest_llmfault._explore.session import Policy
        from pytest_llmfault._explore.verify import averify

        policy = Policy(specs, answer, strict, _as_tuple(ignore))
        return await averify(self, make_app, policy, prompts, settings)

    def exception(
        self, fault: Fault | str, *, provider: str = "openai", stream: bool = False
    ) -> Exception:
        """The exception that the installed SDK raises for a fault, for unit tests of handlers."""
        chosen = as_fault(fault)
        check_choice("provider", provider, self._providers)
        error = None if isinstance(chosen.effect, Crash) else raised_for(chosen, provider, stream)
        if error is None:
            mode = "streamed" if stream else "plain"
            raise ValueError(
                f"The SDK raises nothing for {chosen!r} on a {mode} {provider} request."
            )
        return error

    @property
    def history(self) -> History:
        """What has happened so far."""
        return History(self._simulation.provider.record)

    @property
    def clock(self) -> Clock:
        """`.now` is the seconds since the start, and `.advance(seconds)` lets time pass."""
        return self._simulation.provider.clock

    def _record(self, specs: Iterable[object] = ()) -> Record:
        """The history so far, with whatever else `specs` need in order to be judged."""
        record = self._simulation.provider.record()
        if any(isinstance(spec, Spec) and spec.needs_sdk_errors for spec in specs):
            return replace(record, sdk_errors=sdk_errors())
        return record

    def _metrics_of_load(self) -> Metrics:
        self._simulation.raise_harness_errors()
        record = self._record()
        return measure(record, during=record.loads[-1])

    def _fork(self, *, seed: int) -> LLMFault:
        """A harness for one scenario: this one's options and scenery, and none of its faults."""
        self._has_forked = True
        fork = LLMFault()
        cassette = self._simulation.provider.cassette if self._is_active else None
        fork._options = replace(
            self._options, seed=seed, allow_unfired=True, parent_cassette=cassette
        )
        fork._arrangements = self._arrangements.for_a_scenario()
        return fork

    @property
    def _simulation(self) -> Simulation:
        if self._current is None:
            raise RuntimeError("This LLMFault has not been entered: use it in a `with` block.")
        return self._current

    @property
    def _active(self) -> Simulation:
        if not self._is_active:
            raise RuntimeError("This LLMFault is not active: call it inside its `with` block.")
        return self._simulation

    @property
    def _providers(self) -> frozenset[str]:
        return hosts_for(tuple(self._options.hosts.items())).providers

    def _target(self, text: str | None) -> Target:
        target = Target.parse(text)
        target.check_provider({*self._providers, TOOL})
        return target

    def _arrange(self, arrange: Arrange, scenery: MethodCall | None = None) -> None:
        if self._is_active:
            with self._simulation.provider.lock:
                arrange(self._simulation)
        self._arrangements = self._arrangements.plus(arrange, scenery)

    def _add_script(self, script: list[Fault], target: Target) -> None:
        if script:
            self._arrange(
                lambda simulation: simulation.provider.schedule.add_script(script, target)
            )

    def _follow(self, plan: Plan, target: str | None) -> None:
        targets = [self._target(script.target or target) for script in plan.scripts]
        self._arrange(lambda simulation: simulation.follow(plan, targets))


def _as_tuple(names: Iterable[Any]) -> tuple[Any, ...]:
    return (names,) if isinstance(names, str | re.Pattern) else tuple(names)
