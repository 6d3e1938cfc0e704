"""What a sweep found, as plain data that can cross from an xdist worker to the controller."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pytest_llmfault._model.code import Site
from pytest_llmfault._reports.baseline import BaselineEntry
from pytest_llmfault._reports.findings import Case
from pytest_llmfault._reports.history_data import Data
from pytest_llmfault._reports.reach import Reach, reach_data, reach_from_data
from pytest_llmfault._sweep.strikes import Strike

Rating = Literal["survived", "failed cleanly", "not judged", "known", "finding"]


class BugExample(NamedTuple):
    """The run that best shows a bug. It stays in the process that made it."""

    strike: Strike
    case: Case
    seen_in: str  # the test whose run stands for this test's. Empty if it is its own.

    @property
    def heading(self) -> str:
        if self.seen_in:
            return f"With {self.strike}, in {self.seen_in}, which is alike"
        return f"With {self.strike}"


@dataclass(frozen=True, kw_only=True)
class SweptRun:
    """One rerun of a test, with one fault."""

    site: Site  # The faulted request was sent from this line.
    target: str  # The faulted request was sent to this model.
    fault: str
    is_lasting: bool  # The fault hit every request from the faulted one on.
    outcome: Rating
    reason: str = ""  # This says why the run was not judged.
    is_inferred: bool = False  # It was not run, and has the result of a run that is alike.


@dataclass(frozen=True, kw_only=True)
class SweepResult:
    """All the runs of one test."""

    test: str
    runs: Sequence[SweptRun] = ()
    # One stored finding for each bug that the baseline does not accept. The sweep adds the `test`,
    # the `place` of the request, the `faults` that show the bug, and the `fault` of its example.
    findings: Sequence[Data] = ()
    baseline_entries: Sequence[BaselineEntry] = ()  # Together they would accept all its errors.
    reach: Reach = field(default_factory=Reach)
    shortfall: str = ""  # This says why some or all of the runs are missing.
    hosts: Sequence[str] = ()  # The reruns really connected to these hosts.
    failed_at: str = ""  # A rerun without a fault failed at this line.
    is_cut_short: bool = False
    is_interrupted: bool = False  # It was cut short by Ctrl-C.

    @property
    def alike(self) -> int:
        """The number of runs that were skipped, because another stands for them."""
        return sum(run.is_inferred for run in self.runs)

    @property
    def is_included(self) -> bool:
        return bool(self.runs) and not self.is_cut_short

    @property
    def is_complete(self) -> bool:
        """Whether every planned run was made and judged."""
        return not self.shortfall and all(run.outcome != "not judged" for run in self.runs)

    def to_json(self) -> str:
        runs = [vars(run) for run in self.runs]
        entries = [entry.to_data() for entry in self.baseline_entries]
        reach = reach_data(self.reach)
        return json.dumps(vars(self) | {"runs": runs, "baseline_entries": entries, "reach": reach})

    @classmethod
    def from_json(cls, text: str) -> "SweepResult":
        data = json.loads(text)
        data["runs"] = [SweptRun(**run | {"site": Site(*run["site"])}) for run in data["runs"]]
        data["baseline_entries"] = [*map(BaselineEntry.from_data, data["baseline_entries"])]
        data["reach"] = reach_from_data(data["reach"])
        return cls(**data)
