"""Remembers which faults have been tried on which paths, and shares that among xdist's workers."""

import json
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any


class Ledger:
    """Counts the marks that were made under each key.

    Each worker appends to a file of its own in `folder`, and reads the others'. Nothing is locked:
    if two decide at the same moment, both make the run.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self._marks: dict[str, Counter[Any]] = defaultdict(Counter)
        self._file = folder / uuid.uuid4().hex if folder and folder.is_dir() else None
        self._read: Counter[Path] = Counter()

    def __getitem__(self, key: str) -> Counter[Any]:
        return self._marks[key]

    def add(self, key: str, marks: Iterable[int | str]) -> None:
        marks = list(marks)
        self._marks[key].update(marks)
        if self._file and marks:
            with self._file.open("a", encoding="ascii") as file:
                file.write(json.dumps([key, marks]) + "\n")

    def catch_up(self) -> None:
        for path in self._file.parent.iterdir() if self._file else ():
            if path == self._file:
                continue
            with path.open("rb") as file:
                file.seek(self._read[path])
                whole, end, _ = file.read().rpartition(b"\n")  # The rest is still being written.
            self._read[path] += len(whole + end)
            for key, marks in map(json.loads, whole.splitlines()):
                self._marks[key].update(marks)
