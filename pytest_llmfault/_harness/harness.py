"""`LLMFault`: the object through which a test uses the package."""

from __future__ import annotations

import glob
import os
import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, final, overload

from pytest_llmfault._analysis.metrics import Metrics, measure
from pytest_llmfault._clock import Clock
from pytest_llmfault._harness.history import History
from pytest_llmfault._harness.misuse import for_the_test, must_be_awaited
from pytest_llmfault._harness.serving import Served, serving
from pytest_llmfault._model.catalogue import as_fault
from pytest_llmfault._model.events import Call
from pytest_llmfault._model.faults import Crash, Fault
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.plans import Plan
from pytest_llmfault._model.stamps import SECOND_RUN_DELAY
from pytest_llmfault._model.targets import TOOL, Target
from pytest_llmfault._model.validation import (
    RECORD_MODES,
    check_choice,
    check_count,
    check_flag,
    check_function,
    check_seconds,
)
from pytest_llmfault._provider.capacity import REFILLS
from pytest_llmfault._provider.outside import Confinement
from pytest_llmfault._provider.recorded_replies import RecordedReplies
from pytest_llmfault._provider.replies import Content, GivenReply, as_reply, as_rule_reply
from pytest_llmfault._provider.services import Service
from pytest_llmfault._simulation import tools
from pytest_llmfault._simulation.project import current_project
from pytest_llmfault._simulation.sdk_errors import raised_for, with_sdk_errors
from pytest_llmfault._simulation.simulation import MethodCall, Options, Simulation
from pytest_llmfault._specs import Spec
from pytest_llmfault._specs.verdict import Policy
from pytest_llmfault._transports.patches import active_provider

if TYPE_CHECKING:
    import hypothesis

    from pytest_llmfault._subjects.program import Program
    from pytest_llmfault._verify.conclusion import Coverage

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

    _printed_as = "llmfault"  # A reproduction refers to the harness by its fixture's name.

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
        options = Options(
            cassette=None if cassette is None else Path(cassette).absolute(),
            record=record,
            ignore_fields=_as_tuple(ignore_fields),
            upstream=upstream,
            virtual_time=virtual_time,
            seed=seed,
            allow_unfired=allow_unfired,
            hosts=dict(current_project().hosts),
        )
        self._simulation = Simulation(options, current_project(), _harness_for)

    def __repr__(self) -> str:
        return f"<LLMFault, {'active' if self._simulation.is_active else 'not active'}>"

    def __enter__(self) -> Self:
        simulation = self._simulation
        if simulation.is_active:
            raise RuntimeError("This LLMFault is active already; the fixture enters it for you.")
        simulation.project = current_project()  # It may have been built before pytest was set up.
        simulation.start()
        simulation.provider.invocations.test_code = sys._getframe(1).f_code
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._simulation.__exit__(kind, error, traceback)

    def inject(self, *faults: Fault | str | Plan, target: str | None = None) -> None:
        """Appends a script: one entry for each matching request, the SDK's retries included."""
        aim = self._simulation.target(target)
        script: list[Fault] = []
        for entry in faults:
            if isinstance(entry, Plan):
                self._simulation.inject(script, aim)
                script = []
                self._simulation.follow(entry, target)
            else:
                script.append(as_fault(entry))
        self._simulation.inject(script, aim)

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
        aim = self._simulation.target(target)
        fault = as_fault(fault)
        check_seconds("start", start)
        if duration is not None:
            check_seconds("duration", duration)
        if not 0 < rate <= 1:
            raise ValueError(f"rate={rate!r} must be above 0 and at most 1.")
        if fault.times not in (1, None):
            raise ValueError(f"An outage lasts for duration=, not times=: got {fault!r}.")
        self._simulation.outage(fault, aim, start, duration, rate)

    def simulate(
        self,
        *,
        target: str | None = None,
        latency: float = 0,
        rpm: int | None = None,
        tpm: int | None = None,
        context_window: int | None = None,
        refill: Literal["window", "continuous"] = "window",
    ) -> None:
        """Makes the healthy provider take time, and refuse what is over its limits.

        `rpm` and `tpm` count the requests and input tokens of the last minute, over all of
        `target` together. With `refill="continuous"` each is a token bucket instead, which holds
        a minute's limit and refills evenly.
        """
        limits = {"rpm": rpm, "tpm": tpm, "context_window": context_window}
        aim = self._simulation.target(target)
        check_seconds("latency", latency)
        for name, limit in limits.items():
            if limit is not None:
                check_count(name, limit)
        check_choice("refill", refill, REFILLS)
        keywords = {"target": target, "latency": latency, **limits}
        self._simulation.set_up(
            lambda run: run.provider.capacity.set(aim, latency, refill=refill, **limits),
            MethodCall(
                "simulate", (), keywords | ({"refill": refill} if refill != "window" else {})
            ),
        )

    def cancel(self, after: float) -> None:
        """The caller of the next call goes away, `after` seconds into it.

        An async call is cancelled, a generator is closed, and an ASGI application behind an
        in-process client gets `http.disconnect`.
        """
        check_seconds("after", after)
        self._simulation.cancel(after)

    def heal(self, target: str | None = None) -> None:
        """Drops the pending scripts, outages and cancels, or exempts `target` from them."""
        self._simulation.heal(self._simulation.target(target))

    def reply(self, *replies: GivenReply, target: str | None = None) -> None:
        """Sets the healthy replies, in order, the last repeating.

        Each is text, a dict (sent as JSON), a `ToolCall`, a list of them, or a function of the
        `Request` that returns one of these or a fault.
        """
        aim = self._simulation.target(target)
        if not replies:
            raise TypeError("reply() needs at least one reply.")
        for given in replies:
            if not callable(given):
                as_reply(given)
        self._simulation.set_up(
            lambda run: run.provider.replies.set(replies, aim),
            MethodCall("reply", replies, {"target": target}),
        )

    def reply_when(self, pattern: str, *replies: Content | None) -> None:
        """Sets the healthy replies for the requests in whose text the regular expression is found.

        Each call gets them in order, from the first, and the last repeats. `None` stands for the
        usual reply, and "{text}" within a reply for simulated text. The first match wins.
        """
        if not isinstance(pattern, str):
            raise TypeError(f"reply_when() takes its pattern as a string: got {pattern!r}.")
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}.") from None
        if not replies:
            raise TypeError("reply_when() needs at least one reply.")
        rule = pattern, tuple(map(as_rule_reply, replies))
        self._simulation.set_up(
            lambda run: run.provider.replies.rules.append(rule),
            MethodCall("reply_when", (pattern, *replies), {}),
        )

    def reply_from(self, cassette: str | os.PathLike[str]) -> None:
        """Takes healthy replies from a recording, by stage, whatever prompt it was made with.

        A request that no recording fits gets the usual reply.
        """
        from pytest_llmfault._cassette import Cassette

        hosts = self._simulation.hosts
        replies = Cassette(Path(cassette), record="none", ignore_fields=(), hosts=hosts).by_stage()

        def step(run: Simulation) -> None:
            run.provider.replies.recorded = RecordedReplies(replies, run.provider.journal)

        self._simulation.set_up(step, MethodCall("reply_from", (os.fspath(cassette),), {}))

    def service(self, name: str, url: str, *, reply: object = None) -> None:
        """Makes the requests under `url` attempts on the target "service/NAME", which take faults.

        `reply` is a JSON value, a function of the request that returns one, or an ASGI application.
        Without it the cassette or the test's own mock answers, or else a real loopback server.
        """
        service = Service.parse(name, url, reply)
        if (scenario := active_provider()) and self._is_in_scenario:
            scenario.services.declare(service)
            return
        self._simulation.set_up(
            lambda run: run.provider.services.declare(service),
            MethodCall("service", (name, url), {"reply": reply}),
        )

    @overload
    def tool(self, tool: str, *faults: Fault | str, name: str | None = None) -> Any: ...
    @overload
    def tool(self, tool: T, *faults: Fault | str, name: str | None = None) -> T: ...
    def tool(self, tool: Any, *faults: Fault | str, name: str | None = None) -> Any:
        """Records a tool's runs, and gives them a script of faults.

        A function comes back wrapped. A dotted path or a framework's tool object is patched in
        place, for as long as the harness is active. Given an MCP client, a session or the class of
        one, it watches each of their tools, and `name` says which of them takes the faults.
        """
        found = tools.resolve(tool, name)
        script = [as_fault(fault) for fault in faults]
        if patch := found.patch:
            # A tool that is patched inside `make_app` is left out of reproductions, because they
            # call `make_app` again.
            call = None if self._is_in_scenario else MethodCall("tool", (tool,), {"name": name})
            self._simulation.set_up(lambda run: run.on_stop(patch()), call)
        self._simulation.inject(script, Target(TOOL, glob.escape(found.name or "") or "*"))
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
        return for_the_test(self._active.run(fn, *args, **kwargs))

    @must_be_awaited
    async def arun(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Call[Any]:
        """`run`, on the running event loop."""
        return for_the_test(await self._active.arun(fn, *args, **kwargs))

    def load(
        self,
        ask: Callable[[str], Any],
        *,
        clients: int,
        calls: int = 1,
        ramp: float = 0,
        tier: Callable[[Any], object] | None = None,
    ) -> Metrics:
        """Has `clients` callers, who arrive over `ramp` seconds, each `ask` `calls` prompts.

        `tier` reads the tier from a result, for the metrics that are returned.
        """
        _check_load(ask, clients, calls, ramp, tier)
        caller = self._active.caller
        try:
            caller.complete(partial(caller.load, ask, clients, calls, ramp), "load")
        finally:
            self._simulation.raise_harness_errors()
        return self._metrics_of_load(tier)

    @must_be_awaited
    async def aload(
        self,
        ask: Callable[[str], Any],
        *,
        clients: int,
        calls: int = 1,
        ramp: float = 0,
        tier: Callable[[Any], object] | None = None,
    ) -> Metrics:
        """`load`, on the running event loop."""
        _check_load(ask, clients, calls, ramp, tier)
        await self._active.caller.load(ask, clients, calls, ramp)
        return self._metrics_of_load(tier)

    def serve(self) -> AbstractContextManager[Served]:
        """Puts this provider behind a loopback socket. The rest of the test runs in real time."""
        return serving(self._active)

    def protect_files(self) -> None:
        """Undoes every later change to a file when the test ends, as `verify` does.

        A `control` block's changes are undone when that ends.
        """
        self._simulation.set_up(Simulation.protect_files, MethodCall("protect_files", (), {}))

    def confine(self, *, allow_hosts: Iterable[str] = (), allow_subprocess: bool = False) -> None:
        """Refuses subprocesses, other hosts and other programs' local servers, as the audit does.

        Each of `allow_hosts` is a name or a glob, perhaps with a port, or a Unix socket's path.
        """
        hosts = _as_tuple(allow_hosts)
        if not all(isinstance(host, str) for host in hosts):
            raise TypeError(f"allow_hosts={allow_hosts!r} must be names, as in ['localhost:6379'].")
        check_flag("allow_subprocess", allow_subprocess)
        confinement = Confinement(hosts, allow_subprocess, is_audit=False)
        keywords = {"allow_hosts": list(hosts), "allow_subprocess": allow_subprocess}
        self._simulation.set_up(
            lambda run: run.confine(confinement), MethodCall("confine", (), keywords)
        )

    @contextmanager
    def control(self) -> Iterator[None]:
        """Makes the block's calls the healthy run that `check` compares the test's calls with.

        They run in a simulation of their own, with the same replies and tools and no fault. A
        second block has another seed and start time, and what differs between the two is noise.
        """
        own = self._active
        earlier = own.provider.control
        seed = own.options.seed + 1 if earlier else own.options.seed
        with own.nested(seed, own.options.ignore) as self._simulation:
            if earlier and own.options.virtual_time:
                self._simulation.provider.clock.advance(SECOND_RUN_DELAY)
            try:
                yield
            finally:
                record = self._simulation.provider.record()
                if earlier and [c.name for c in earlier.calls] == [c.name for c in record.calls]:
                    record = replace(record, control=replace(earlier, control=None))
                own.provider.control = record
                self._simulation = own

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
        record = with_sdk_errors(simulation.provider.record(), specs, simulation.provider.sources)
        return simulation.check(record, Policy(specs, answer, strict, _as_tuple(ignore)))

    def verify(
        self,
        make_app: Callable[..., Any] | Program,
        *specs: Spec,
        prompts: Sequence[str] | None = None,
        settings: hypothesis.settings | None = None,
        answer: Callable[[Any], str] | None = None,
        strict: bool = False,
        ignore: Iterable[str] = (),
        isolate: bool = False,
        workers: int = 1,
        budget: float | None = None,
        exhaustive: bool = False,
    ) -> Coverage:
        """Finds the smallest scenarios that break the specs. Returns what it covered.

        `make_app()` builds fresh state and returns or yields `ask(prompt)`, sync or async. A
        parameter called `llmfault` gets the scenario's harness. Each scenario is judged as by
        `check`. With `isolate` each runs in a fork, `workers` of them at a time.

        The search stops after `budget` real seconds. With `exhaustive` it skips nothing, and has
        no bound of its own.
        """
        from pytest_llmfault._subjects.program import finish
        from pytest_llmfault._verify.verify import executor_for, verify

        policy = Policy(specs, answer, strict, _as_tuple(ignore))
        with executor_for(self._simulation, make_app, isolate, workers) as executor:
            return finish(verify(executor, policy, prompts, settings, budget, exhaustive))

    @must_be_awaited
    async def averify(
        self,
        make_app: Callable[..., Any] | Program,
        *specs: Spec,
        prompts: Sequence[str] | None = None,
        settings: hypothesis.settings | None = None,
        answer: Callable[[Any], str] | None = None,
        strict: bool = False,
        ignore: Iterable[str] = (),
        isolate: bool = False,
        workers: int = 1,
        budget: float | None = None,
        exhaustive: bool = False,
    ) -> Coverage:
        """`verify`, on the running event loop."""
        from pytest_llmfault._verify.verify import executor_for, verify

        policy = Policy(specs, answer, strict, _as_tuple(ignore))
        executor = executor_for(self._simulation, make_app, isolate, workers, on_running_loop=True)
        with executor:
            return await verify(executor, policy, prompts, settings, budget, exhaustive)

    def exception(
        self, fault: Fault | str, *, provider: str = "openai", stream: bool = False
    ) -> Exception:
        """The exception that the installed SDK raises for a fault, for unit tests of handlers."""
        chosen = as_fault(fault)
        check_choice("provider", provider, self._simulation.hosts.providers)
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

    def _metrics_of_load(self, tier: Callable[[Any], object] | None) -> Metrics:
        self._simulation.raise_harness_errors()
        record = self._simulation.provider.record()
        return measure(record, during=record.loads[-1], tier=tier)

    @property
    def _is_in_scenario(self) -> bool:
        """Whether `make_app` is using the test's harness, while a scenario has its own."""
        own = self._simulation
        return own.is_active and active_provider() is not own.provider

    @property
    def _active(self) -> Simulation:
        if not self._simulation.is_active:
            raise RuntimeError("This LLMFault is not active: call it inside its `with` block.")
        return self._simulation


def _harness_for(simulation: Simulation) -> LLMFault:
    harness = object.__new__(LLMFault)
    harness._simulation = simulation
    return harness


def simulation_of(harness: LLMFault) -> Simulation:
    """Returns the engine behind a harness, for the plugin and the command line."""
    return harness._simulation


def _check_load(ask: object, clients: int, calls: int, ramp: float, tier: object) -> None:
    if not callable(ask):
        raise TypeError(f"load() takes a function of the prompt: got {ask!r}.")
    check_count("clients", clients)
    check_count("calls", calls)
    check_seconds("ramp", ramp)
    if tier is not None:
        check_function("tier", tier, "from a call's result to its tier")


def _as_tuple(names: Iterable[Any]) -> tuple[Any, ...]:
    return (names,) if isinstance(names, str | re.Pattern) else tuple(names)
