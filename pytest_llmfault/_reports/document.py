"""The report document, from which the terminal's summary and each file are all made.

It is a stored format, which docs/reports.md describes: add fields, and never change one.
"""

import json
from bisect import insort
from collections import Counter
from collections.abc import Iterable

from pytest_llmfault._reports.blocks import Code, Section, Table
from pytest_llmfault._reports.fault_table import fault_table
from pytest_llmfault._reports.grouping import counts_of, groups_in
from pytest_llmfault._reports.history_data import VERSION, Data
from pytest_llmfault._reports.reach import Reach, merged, reach_data, reach_from_data
from pytest_llmfault._safety.text import Mask

_Rank = tuple[bool, bool, bool, bool, str]

_HISTORY_BYTES = 20_000_000
_LONGEST_BLOCK = 20_000


class Report:
    """Gathers entries, in bounded memory. Which histories it keeps does not depend on order."""

    def __init__(self, history_bytes: int = _HISTORY_BYTES) -> None:
        self._entries: list[Data] = []
        self._room = history_bytes
        # Each item holds an entry's rank, its index, and its histories as JSON, which saves memory.
        self._histories: list[tuple[_Rank, int, str]] = []
        self._cutoff: _Rank | None = None
        self._reach: Reach | None = None  # None until a search has been added

    def add_reach(self, reach: Reach) -> None:
        self._reach = merged([self._reach or Reach(), reach])

    def add(self, entry: Data) -> None:
        entry = dict(entry)
        if reach := entry.pop("reach", None):
            self.add_reach(reach_from_data(reach))
        histories = [scenario["history"] for scenario in entry["scenarios"]]
        scenarios = [scenario | {"history": None} for scenario in entry["scenarios"]]
        self._entries.append(entry | {"scenarios": scenarios})
        # Histories go in this order of need: failures, findings, loads, and runs with faults.
        rank = (
            entry["outcome"] != "failed",
            not entry["findings"],
            not any(history and history["loads"] for history in histories),
            not any(target["tested"] for target in entry["targets"]),
            entry["id"],
        )
        if self._cutoff is not None and rank >= self._cutoff:
            return
        text = json.dumps(histories, separators=(",", ":"))
        insort(self._histories, (rank, len(self._entries) - 1, text))
        self._room -= len(text)
        while self._room < 0:
            self._cutoff, _, dropped = self._histories.pop()
            self._room += len(dropped)

    def document(
        self,
        title: str,
        *,
        source: str,
        sections: Iterable[Section] = (),
        notes: Iterable[str] = (),
    ) -> Data:
        """Builds the document. It sorts pytest's tests, since xdist finishes them in any order."""
        kept = {place: text for _, place, text in self._histories}
        places = list(range(len(self._entries)))
        if source == "pytest":
            places.sort(key=lambda place: self._entries[place]["id"])
        tests: list[Data] = []
        findings: list[Data] = []
        for place in places:
            entry = self._entries[place]
            findings += ({"test": len(tests)} | finding for finding in entry["findings"])
            tests.append(_test(entry, kept.get(place)))
        findings.sort(key=lambda finding: (finding["caught"], finding["level"], finding["rule"]))
        levels = Counter(finding["level"] for finding in findings if not finding["caught"])
        scenarios = [scenario for test in tests for scenario in test["scenarios"]]
        mask = Mask()
        document: Data = {
            "format": "llmfault-report",
            "version": VERSION,
            "title": mask.text(title),
            "source": source,
            "notes": [mask.text(note) for note in notes],
            "summary": {
                "tests": len(tests),
                "failed": sum(test["outcome"] == "failed" for test in tests),
                "runs": sum(test["runs"] for test in tests),
                "timelines": sum(scenario["history"] is not None for scenario in scenarios),
                "errors": levels["error"],
                "warnings": levels["warning"],
                "complete": all(test.get("complete", True) for test in tests),
            },
            "reach": self._reach and reach_data(self._reach),
            "findings": findings,
            "faults": fault_table(target for test in tests for target in test["targets"]),
            "sections": [_section(section, mask) for section in sections],
            "tests": tests,
        }
        # `errors` and `warnings` count a bug once in each test. Every form shows `distinct`.
        document["summary"]["distinct"] = counts_of(groups_in(document))
        return document


def _test(entry: Data, histories: str | None) -> Data:
    test = {name: value for name, value in entry.items() if name != "findings"}
    if histories:
        pairs = zip(entry["scenarios"], json.loads(histories), strict=True)
        test["scenarios"] = [scenario | {"history": history} for scenario, history in pairs]
    return test


def _section(section: Section, mask: Mask) -> Data:
    def block_data(block: str | Table | Code) -> Data:
        if isinstance(block, Table):
            columns, *rows = ([*map(mask.text, row)] for row in (block.columns, *block.rows))
            return {"type": "table", "columns": columns, "rows": rows, "marked": [*block.marked]}
        if isinstance(block, Code):
            return {"type": "code", "text": mask.text(block.text, _LONGEST_BLOCK)}
        return {"type": "text", "text": mask.text(block, _LONGEST_BLOCK)}

    return {"title": mask.text(section.title), "blocks": [*map(block_data, section.blocks)]}
