"""Counts the tools that were offered and called, and says why the others were not."""

from collections.abc import Iterator

from pytest_llmfault._explorer.reach.functions import Functions
from pytest_llmfault._model.events import Attempt, Record
from pytest_llmfault._model.faults import has_trait
from pytest_llmfault._reports.reach import NEVER_ALLOWED, NEVER_ASKED_FOR, NEVER_RAN, ToolReach


class ToolTally:
    def __init__(self) -> None:
        self._offered: set[str] = set()
        self._allowed: set[str] = set()  # by the `tool_choice` of some request
        self._asked_for: set[str] = set()
        self._asked_with_lines: set[str] = set()  # asked for in a run whose lines were recorded
        self._ran: set[str] = set()  # This is known only of those given to `llmfault.tool`.

    def add(self, record: Record) -> None:
        self._ran.update(run.name for run in record.tool_runs)
        for attempt in record.attempts:
            request = attempt.request
            self._offered.update(request.tools)
            if not request.tools_forbidden:
                self._allowed.update(request.required_tools or request.tools)
            if attempt.reply and _has_sound_calls(attempt):
                names = [call.name for call in attempt.reply.tool_calls]
                self._asked_for.update(names)
                if record.lines:
                    self._asked_with_lines.update(names)

    def tools(self, functions: Functions) -> Iterator[ToolReach]:
        for name in sorted(self._offered | self._ran):
            reason = "" if name in self._ran else self._why_not_called(name, functions)
            yield ToolReach(name, not reason, reason)

    def _why_not_called(self, name: str, functions: Functions) -> str:
        if name not in self._asked_for:
            if name not in self._allowed:
                return NEVER_ALLOWED
            return NEVER_ASKED_FOR
        if name not in self._asked_with_lines:
            return ""
        # A class of that name is the schema of an answer, and has nothing to run.
        written = [each for each in functions.named(name) if not each.is_class]
        if written and not any(map(functions.has_run, written)):
            return NEVER_RAN
        return ""


def _has_sound_calls(attempt: Attempt) -> bool:
    """A call that a fault has damaged, or kept from arriving, does not put its tool to the test."""
    fault = attempt.fault
    if fault and has_trait(fault, "repeats_tool_call"):
        return attempt.outcome != "cancelled"
    return attempt.outcome == "ok"
