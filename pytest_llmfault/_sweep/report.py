"""Builds the report's entry for the sweep of one test."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from pytest_llmfault._reports.entries import EntryBuilder
from pytest_llmfault._reports.fault_table import FaultTally
from pytest_llmfault._reports.history_data import Data
from pytest_llmfault._safety.text import Mask
from pytest_llmfault._sweep.results import BugExample, SweepResult
from pytest_llmfault._sweep.sweeper import SweptTest


def sweep_entry(
    swept: SweptTest,
    result: SweepResult,
    examples: Sequence[BugExample],
    *,
    name: str,
    outcome: str,
    mask: Mask,
    command: Callable[[str], str],
) -> Data:
    """Counts every faulted run, and shows the examples. `command` takes a kind of fault."""
    tally = FaultTally()
    for trial in swept.trials.values():
        tally.count(trial.observation.record)
    for run in result.runs:
        if run.is_inferred:
            tally.mark_alike(run.target, run.fault)
        if run.outcome == "finding":
            tally.mark_broken(run.target, run.fault)
    entry = EntryBuilder(name, outcome, tally, mask, root=swept.test.own.root, sweep_of=result.test)
    for example in examples:
        case, rerun = example.case, command(example.strike.fault.kind)
        entry.show(example.heading, case.record, [case.finding], rerun)
    broken_rules: dict[str, set[str]] = defaultdict(set)
    for finding in result.findings:
        for kind in finding["faults"]:
            broken_rules[kind].add(finding["rule"])
    broke = {kind: sorted(rules) for kind, rules in broken_rules.items()}
    return entry.data(command=command(""), reach=result.reach) | {"broke": broke}
