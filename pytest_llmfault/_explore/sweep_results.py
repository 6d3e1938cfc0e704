"""What a sweep found, as plain data that can cross from an xdist worker to the controller."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from pytest_llmfault._model.events import Site
from pytest_llmfault._reports import plain

Outcome = Literal["survived", "failed cleanly", "not judged", "finding"]


class Place(NamedTuple):
    """A line of the application, named in the same way on every machine."""

    file: str
    line: int
    function: str

    @classmethod
    def of(cls, site: Site, root: Path) -> "Place":
        try:
            file = Path(os.path.relpath(site.file, root) if os.path.isabs(site.file) else site.file)
        except ValueError:  # on another drive
            file = Path(Path(site.file).name)
        return cls(file.as_posix(), site.line, site.function)

    def __str__(self) -> str:
        return plain(f"{self.file}:{self.line} in {self.function}")


def code_of(line: str) -> str:
    """A line of source, however it is spaced, and without any key in it."""
    return plain(" ".join(line.split()))


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A finding of one run."""

    rule: str
    place: Place
    error: str = ""  # the exception's type, for an unexpected error
    code: str = ""  # the text of the line
    is_warning: bool = False
    text: str = ""  # the whole explanation, which only a test's first run with this bug keeps

    @property
    def bug(self) -> tuple[Place, str, str]:
        """What findings share if they are the same bug."""
        return self.place, self.rule, self.error

    @property
    def name(self) -> str:
        return f"{self.rule} ({self.error})" if self.error else self.rule


@dataclass(frozen=True, kw_only=True)
class Run:
    """One rerun of a test, with one fault."""

    site: Place  # where the faulted request was sent from
    request: int  # from 1
    fault: str
    for_good: bool
    outcome: Outcome
    problems: tuple[Problem, ...] = ()
    reason: str = ""  # why it was not judged


@dataclass(frozen=True, kw_only=True)
class Swept:
    """All the runs of one test."""

    test: str
    runs: tuple[Run, ...] = ()
    shortfall: str = ""  # why some runs, or all, are missing

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Swept":
        data = json.loads(text)
        for run in data["runs"]:
            run["site"] = Place(*run["site"])
            run["problems"] = tuple(
                Problem(**{**problem, "place": Place(*problem["place"])})
                for problem in run["problems"]
            )
        return cls(**{**data, "runs": tuple(Run(**run) for run in data["runs"])})
