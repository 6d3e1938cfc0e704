"""The public view of what has happened so far."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, final

from pytest_llmfault import _reports
from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.metrics import Metrics, measure
from pytest_llmfault._model.events import Attempt, Call, Record, ToolRun
from pytest_llmfault._reports.history_data import history_json


@final
class History:
    """What the application did. Each attribute is read afresh, so the view stays current."""

    def __init__(self, record: Callable[[], Record]) -> None:
        self._record = record

    @property
    def attempts(self) -> list[Attempt]:
        """Every HTTP request to a provider or a service, the SDK's own retries included."""
        return list(self._record().all_attempts)

    @property
    def calls(self) -> list[Call[Any]]:
        """Every finished `run` and `arun`."""
        record = self._record()
        return [replace(call, attempts=record.attempts_of(call)) for call in record.calls]

    @property
    def tool_calls(self) -> list[ToolRun]:
        """Every run of a tool that was given to `llmfault.tool`."""
        return list(self._record().tool_runs)

    @property
    def waits(self) -> list[float]:
        """The seconds from each failed attempt's end to the start of its retry."""
        return list(Analysis(self._record()).waits)

    def metrics(self, *, tier: Callable[[Any], object] | None = None) -> Metrics:
        """Rates, latencies, tiers, tokens and peaks. `tier` reads the tier from a result."""
        return measure(self._record(), tier=tier)

    def timeline(self) -> str:
        """The history as the text that failures show."""
        return _reports.timeline(self._record())

    def to_json(self) -> str:
        """The whole history as JSON text, with API keys masked and long texts cut short."""
        return history_json(self._record())

    def __repr__(self) -> str:
        record = self._record()
        return f"<History: attempts={len(record.all_attempts)}, calls={len(record.calls)}>"
