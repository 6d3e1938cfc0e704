"""What a sweep found, as plain data that can cross from an xdist worker to the controller."""

import json
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple

from pytest_llmfault._model.code import Site
from pytest_llmfault._model.findings import Impact

Rating = Literal["survived", "failed cleanly", "not judged", "finding"]


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A finding of one run."""

    rule: str
    place: Site
    error: str = ""  # An unexpected error gives its exception's type here.
    code: str = ""  # This is the source text of the line.
    is_warning: bool = False
    impact: Impact = "medium"
    owner: str = "application"
    at: Site | None = None  # This is the line to mend, which may lie in a library.
    callers: tuple[str, ...] = ()  # A baseline tells the users of one wrapper apart by these.
    text: str = ""  # Only a test's first run with this bug keeps the whole explanation.

    @property
    def bug(self) -> tuple[Site, str, str]:
        """Findings with the same value here are the same bug."""
        return self.place, self.rule, self.error

    @property
    def case(self) -> tuple[object, ...]:
        """Findings with the same value here need only one explanation."""
        return self.bug, self.impact, self.callers

    @property
    def name(self) -> str:
        return f"{self.rule} ({self.error})" if self.error else self.rule


@dataclass(frozen=True, kw_only=True)
class CellResult:
    """One rerun of a test, with one fault."""

    site: Site  # The faulted request was sent from this line.
    request: int  # Requests are numbered from 1.
    fault: str
    for_good: bool
    outcome: Rating
    problems: tuple[Problem, ...] = ()
    reason: str = ""  # This says why the run was not judged.
    is_inferred: bool = False  # It was not run, and has the result of a run that is alike.


@dataclass(frozen=True, kw_only=True)
class SweepResult:
    """All the runs of one test."""

    test: str
    runs: tuple[CellResult, ...] = ()
    shortfall: str = ""  # This says why some or all of the runs are missing.
    hosts: tuple[str, ...] = ()  # The reruns really connected to these.
    failed_at: str = ""  # A rerun without a fault failed at this line.
    alike: int = 0  # So many runs were skipped, because others had shown what they would.
    is_cut_short: bool = False

    @property
    def is_included(self) -> bool:
        return bool(self.runs) and not self.is_cut_short

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def occurrences(self) -> "list[Occurrence]":
        return [Occurrence(self.test, run, each) for run in self.runs for each in run.problems]

    @classmethod
    def from_json(cls, text: str) -> "SweepResult":
        data = json.loads(text)
        for run in data["runs"]:
            run["site"] = Site(*run["site"])
            run["problems"] = tuple(
                Problem(
                    **{
                        **each,
                        "place": Site(*each["place"]),
                        "callers": tuple(each["callers"]),
                        "at": each["at"] and Site(*each["at"]),
                    }
                )
                for each in run["problems"]
            )
        return cls(
            **{
                **data,
                "hosts": tuple(data["hosts"]),
                "runs": tuple(CellResult(**run) for run in data["runs"]),
            }
        )


class Occurrence(NamedTuple):
    test: str
    run: CellResult
    problem: Problem
