"""One run of a tool: its fault, and its entry in the history."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from pytest_llmfault._model.errors import Crashed
from pytest_llmfault._model.events import Outcome, ToolRun
from pytest_llmfault._model.faults import (
    Crash,
    Delay,
    Fault,
    ToolError,
    ToolHang,
    ToolResult,
    has_trait,
)
from pytest_llmfault._model.snapshots import Snapshot
from pytest_llmfault._model.targets import TOOL
from pytest_llmfault._provider.exceptions import as_raised
from pytest_llmfault._provider.exchange import ENDLESS
from pytest_llmfault._provider.provider import Provider
from pytest_llmfault._provider.schedule import Candidate
from pytest_llmfault._safety.showing import fingerprint

__tracebackhide__ = True

_WhyUnfit = Callable[[Fault], str | None]


class ToolExchange:
    """A wrapper runs the tool if `begin()` says so, and returns `end(value)`."""

    def __init__(self, provider: Provider, run: ToolRun) -> None:
        self.run = run
        self._provider = provider
        self._effect = run.fault.effect if run.fault else None

    def begin(self) -> bool:
        if self._delay:
            self._provider.clock.wait(self._delay)
        return self._may_work()

    async def abegin(self) -> bool:
        if self._delay:
            await self._provider.clock.await_(self._delay)
        return self._may_work()

    @property
    def _delay(self) -> float:
        if isinstance(self._effect, ToolHang):
            return ENDLESS
        return self._effect.seconds if isinstance(self._effect, Delay) else 0

    def _may_work(self) -> bool:
        if isinstance(self._effect, ToolHang):
            self.write(endless=True)
            raise TimeoutError(f"{self.run.name} gave no answer in {ENDLESS} s")
        self.raise_fault(after=False)
        return not isinstance(self._effect, ToolResult)

    def end(self, value: Any) -> Any:
        if isinstance(self._effect, ToolResult):
            value = self._effect.value
        else:
            self.write(did_work=True)
        self.raise_fault(after=True)
        self.write(snapshot=Snapshot(value))
        return value

    def raise_fault(self, *, after: bool) -> None:
        effect = self._effect
        if isinstance(effect, Crash) and effect.after == after:
            raise Crashed(f"{self.run.fault!r} in the tool {self.run.name}")
        if isinstance(effect, ToolError) and effect.after == after:
            raise self._exception(effect)

    def _exception(self, effect: ToolError) -> BaseException:
        if isinstance(effect.exception, BaseException):
            return effect.exception.with_traceback(None)
        try:
            return (effect.exception or ConnectionError)(f"{self.run.name} is unavailable")
        except TypeError as error:
            self._provider.refuse(
                f"{self.run.fault!r} cannot build its exception from a message: {error}. Give it"
                " an instance in place of the class."
            )

    def write(self, **changes: Any) -> None:
        self.run = replace(self.run, **changes)
        self._provider.journal.tool_runs[self.run.number - 1] = self.run


def _why_unfit(fault: Fault) -> str | None:
    return None if fault.hits_tools else "it is a fault of requests, not of tools"


@contextmanager
def running_tool(
    provider: Provider, name: str, arguments: Mapping[str, Any], why_unfit: _WhyUnfit = _why_unfit
) -> Iterator[ToolExchange]:
    exchange = ToolExchange(provider, _open(provider, name, arguments, why_unfit))
    outcome: Outcome = "ok"
    try:
        yield exchange
        if exchange.run.outcome == "failed":  # It reported an error in its result.
            outcome = "failed"
    except BaseException as error:
        outcome = "failed" if isinstance(error, Exception) else "cancelled"
        exchange.write(
            raised=as_raised(error, provider.sources),
            error_fingerprint=fingerprint((error.args, vars(error))),
        )
        raise
    finally:
        order = provider.journal.next_order()
        exchange.write(outcome=outcome, ended=provider.clock.now, end_order=order)


def _open(
    provider: Provider, name: str, arguments: Mapping[str, Any], why_unfit: _WhyUnfit
) -> ToolRun:
    provider.admit_caller()
    candidate = Candidate(
        lambda target: target.provider == TOOL and fnmatchcase(name, target.model),
        why_unfit,
    )
    journal = provider.journal
    with provider.lock:
        entry = provider.take_fault(candidate)
        fault = entry.fault if entry and not has_trait(entry.fault, "passes") else None
        call = journal.call_behind()
        run = ToolRun(
            number=len(journal.tool_runs) + 1,
            name=name,
            inputs={name: Snapshot.of(value) for name, value in arguments.items()},
            fingerprints={name: fingerprint(value) for name, value in arguments.items()},
            fault=fault,
            started=provider.clock.now,
            call=call.number if call else None,
            actor=journal.actor(),
            start_order=journal.next_order(),
            path=provider.sources.current_path(),
        )
        journal.tool_runs.append(run)
        if entry and fault:
            provider.healthy.off_cassette.interrupt_tool()
            provider.watch_tool_for_runaway(run, entry.ends_at)
    return run
