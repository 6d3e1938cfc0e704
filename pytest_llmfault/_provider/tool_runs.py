"""One run of a tool: its fault, and its entry in the history."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from pytest_llmfault._model.errors import Crashed
from pytest_llmfault._model.events import Outcome, ToolRun
from pytest_llmfault._model.faults import Crash, Delay, ToolError, ToolHang, ToolResult
from pytest_llmfault._model.targets import TOOL
from pytest_llmfault._provider.exchange import ENDLESS
from pytest_llmfault._provider.schedule import Occasion

if TYPE_CHECKING:
    from pytest_llmfault._provider.provider import Provider

__tracebackhide__ = True


class ToolExchange:
    """A wrapper runs the tool if `begin()` says so, and returns `end(value)`."""

    def __init__(self, provider: "Provider", run: ToolRun) -> None:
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
        self._strike(after=False)
        return not isinstance(self._effect, ToolResult)

    def end(self, value: Any) -> Any:
        if isinstance(self._effect, ToolResult):
            value = self._effect.value
        else:
            self.write(did_work=True)
        self._strike(after=True)
        self.write(value=value)
        return value

    def _strike(self, *, after: bool) -> None:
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


@contextmanager
def running_tool(
    provider: "Provider", name: str, arguments: Mapping[str, Any]
) -> Iterator[ToolExchange]:
    exchange = ToolExchange(provider, _open(provider, name, arguments))
    outcome: Outcome = "ok"
    try:
        yield exchange
    except BaseException as error:
        outcome = "failed" if isinstance(error, Exception) else "cancelled"
        exchange.write(error=error)
        raise
    finally:
        order = provider.journal.next_order()
        exchange.write(outcome=outcome, ended=provider.clock.now, end_order=order)


def _open(provider: "Provider", name: str, arguments: Mapping[str, Any]) -> ToolRun:
    provider.admit_caller()
    occasion = Occasion(
        lambda target: target.provider == TOOL and fnmatchcase(name, target.model),
        lambda fault: None if fault.hits_tools else "it is a fault of requests, not of tools",
    )
    journal = provider.journal
    with provider.lock:
        entry = provider.take_fault(occasion)
        fault = entry.fault if entry and entry.fault.kind != "ok" else None
        call = journal.call_behind()
        run = ToolRun(
            number=len(journal.tool_runs) + 1,
            name=name,
            arguments=dict(arguments),
            fault=fault,
            started=provider.clock.now,
            call=call.number if call else None,
            actor=journal.actor(),
            start_order=journal.next_order(),
        )
        journal.tool_runs.append(run)
        if entry and fault:
            provider.detours.interrupt_tool()
            provider.watch_tool_for_runaway(run, entry.ends_at)
    return run
