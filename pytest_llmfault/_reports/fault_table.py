"""Which faults each target has been tested with."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from pytest_llmfault import faults
from pytest_llmfault._analysis.wording import count
from pytest_llmfault._model.catalogue import plain_faults
from pytest_llmfault._model.events import Attempt, Record
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.targets import TOOL
from pytest_llmfault._reports.history_data import Data
from pytest_llmfault._safety.text import Mask

_GROUPS = ("transient", "degraded", "permanent", "tool", "other")
_TOOL_FAULTS = (faults.tool_error(), faults.tool_hang(), faults.tool_result(None))


class FaultTally:
    """Counts the requests and faults of any number of runs, and keeps none of them."""

    def __init__(self) -> None:
        self.runs = 0
        self._kinds: dict[str, Counter[str]] = defaultdict(Counter)
        self._broken: dict[str, set[str]] = defaultdict(set)
        self._alike: dict[str, set[str]] = defaultdict(set)
        self._statuses: dict[str, set[int]] = defaultdict(set)

    def count(self, record: Record) -> None:
        self.runs += 1
        for attempt in record.all_attempts:
            self._kinds[_target(attempt)][_kind(attempt.fault)] += 1
            if attempt.status:
                self._statuses[_target(attempt)].add(attempt.status)
        for run in record.tool_runs:
            self._kinds[f"{TOOL}/{run.name}"][_kind(run.fault)] += 1

    def blame(self, errors: Iterable[Finding]) -> None:
        for error in errors:
            met = {(_target(a), _kind(a.fault)) for a in error.attempts if a.fault}
            # If the evidence holds several faults, any of them may be innocent, so none is blamed.
            if len(met) == 1:
                self.mark_broken(*met.pop())

    def mark_broken(self, target: str, kind: str) -> None:
        self._broken[target].add(kind)

    def mark_alike(self, target: str, kind: str) -> None:
        """A sweep did not try this fault, since the application cannot tell it from another."""
        self._alike[target].add(kind)

    def data(self, mask: Mask) -> list[Data]:
        return [
            {
                "target": mask.text(target),
                "requests": kinds.total(),
                "tested": {kind: kinds[kind] for kind in sorted(kinds) if kind != "ok"},
                "broken": sorted(self._broken[target] - {"ok"}),
                "alike": sorted(self._alike[target] - kinds.keys()),
                "statuses": sorted(self._statuses[target]),
            }
            for target, kinds in sorted(self._kinds.items())
        ]


def _target(attempt: Attempt) -> str:
    return f"{attempt.provider}/{attempt.model}"


def _kind(fault: Fault | None) -> str:
    return fault.kind if fault else "ok"


def fault_table(tallies: Iterable[Data]) -> Data:
    """Adds up the targets of every test."""
    by_target: dict[str, list[Data]] = defaultdict(list)
    for tally in tallies:
        by_target[tally["target"]].append(tally)
    groups: dict[str, str] = {f.kind: f.severity for f in plain_faults() if f.severity}
    of_models, of_tools = list(groups), [fault.kind for fault in _TOOL_FAULTS]
    targets = []
    for target in sorted(by_target, key=lambda target: (_is_tool(target), target)):
        tested: Counter[str] = Counter()
        for tally in by_target[target]:
            tested.update(tally["tested"])
        if _is_tool(target):
            groups |= dict.fromkeys(of_tools, "tool")
        # `latency`, `http` and `crash` are shown where used, but never listed as untested.
        groups |= {kind: "other" for kind in sorted(tested) if kind not in groups}
        alike = {kind for tally in by_target[target] for kind in tally["alike"]} - tested.keys()
        expected = of_tools if _is_tool(target) else of_models
        targets.append(
            {
                "target": target,
                "requests": sum(tally["requests"] for tally in by_target[target]),
                "tested": {kind: tested[kind] for kind in groups if kind in tested},
                "broken": sorted({kind for tally in by_target[target] for kind in tally["broken"]}),
                "alike": [kind for kind in groups if kind in alike],
                "never": [kind for kind in expected if kind not in tested and kind not in alike],
            }
        )
    kinds = sorted(groups, key=lambda kind: _GROUPS.index(groups[kind]))
    return {"kinds": [{"kind": kind, "group": groups[kind]} for kind in kinds], "targets": targets}


def kinds_covered(row: Data) -> int:
    """How many kinds of fault a target of the table has met, or would react to alike."""
    return len(row["tested"]) + len(row.get("alike", ()))


def coverage_of(row: Data) -> str:
    covered = kinds_covered(row)
    kinds = f"{covered} of {covered + len(row['never'])} fault kinds"
    if alike := row.get("alike"):
        kinds += f" ({len(alike)} of them skipped as alike)"
    return f"{kinds}, {count(row['requests'], 'request')}"


def never_tested(row: Data, kinds: Sequence[Data]) -> Iterator[str]:
    """The kinds that never fired on a target. A group that is missing whole is named as one."""
    for group, members in groupby(kinds, key=lambda kind: kind["group"]):
        names = [kind["kind"] for kind in members]
        missed = [name for name in names if name in row["never"]]
        if missed == names:
            yield f"any {group} fault"
        else:
            yield from missed


def _is_tool(target: str) -> bool:
    return target.startswith(f"{TOOL}/")
