"""A sweep's results, for people to read."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from textwrap import fill

from pytest_llmfault._analysis.wording import count
from pytest_llmfault._model.code import Site
from pytest_llmfault._model.findings import IMPACTS, Impact, is_at_least
from pytest_llmfault._reports.blocks import Fact
from pytest_llmfault._reports.facts import also_broken, cause_and_fix
from pytest_llmfault._reports.findings import explain, outside_warning
from pytest_llmfault._reports.grouping import grouped
from pytest_llmfault._reports.history_data import Data
from pytest_llmfault._reports.reach import merged, reach_lines
from pytest_llmfault._reports.terminal import WIDTH, fact_lines
from pytest_llmfault._safety.text import plain
from pytest_llmfault._sweep.results import BugExample, SweepResult, SweptRun

# The outcomes run from best to worst. Where several runs share a symbol, it shows the worst.
_SYMBOLS = {
    "survived": ".",
    "failed cleanly": "x",
    "not judged": "?",
    "known": "k",
    "finding": "F",
}
_MEANINGS = {
    "survived": "The test still passed.",
    "failed cleanly": "The test failed cleanly, and the application broke no rule.",
    "not judged": "The run could not be judged.",
    "known": "The baseline accepts the finding.",
    "finding": "The application broke a rule.",
}
_COLUMNS = "ABCDEFGH"
_MAX_NAMED = 5


@dataclass(frozen=True)
class SweepText:
    kinds: Sequence[str]
    command: Callable[[str, str], str]  # It gives the command for one test and one kind of fault.
    fail_on: Impact = "low"
    is_verbose: bool = False

    def failure(self, result: SweepResult, examples: Sequence[BugExample]) -> str:
        """Explains why the sweep of this test fails, or returns "" if it does not."""
        failing = [
            (finding, example)
            for finding, example in zip(result.findings, examples, strict=True)
            if example.case.fails and is_at_least(example.case.finding.impact, self.fail_on)
        ]
        failing.sort(key=lambda item: _failure_order(item[0]))
        names, sections = [], []
        for finding, example in failing:
            case = example.case
            names.append(f"{_name(finding)} at {_place(finding)}")
            sections.append(f"{plain(example.heading)}:\n{explain([case.finding], case.record)}")
            sections.append("\n".join(_lines(self._how_to_repeat([finding]), margin=0)))
        return "\n\n".join(["; ".join(names), *sections])

    def summary(self, results: Iterable[SweepResult]) -> Iterator[str]:
        results = sorted(results, key=lambda result: result.test)
        yield from self._findings(results)
        yield from self._table([run for result in results for run in result.runs])
        if hosts := {host for result in results for host in result.hosts}:
            yield from (_wrapped("Warning: ", [outside_warning("The sweep", hosts)]), "")
        yield from self._gaps(results)
        if alike := sum(result.alike for result in results):
            yield fill(
                f"The sweep skipped {count(alike, 'run')} as alike: each has the findings of a run "
                "that read the same values after the same fault. --llmfault-sweep=all makes them.",
                WIDTH,
            )
        if any(result.runs for result in results):
            yield from reach_lines(merged(result.reach for result in results))
        yield from _totals(results)

    def _findings(self, results: Sequence[SweepResult]) -> Iterator[str]:
        findings = [finding for result in results for finding in result.findings]
        # A report has its findings in this order too, so both group them alike.
        findings.sort(key=lambda finding: (finding["level"], finding["rule"]))
        folded = []
        for group in grouped(findings):
            worst = group.worst
            heading = f"{_place(worst)}: {_name(worst)}"
            if worst["level"] == "error":
                tests = {finding["test"] for finding in group.findings}
                heading += f", in {count(len(tests), 'test')}"
            else:
                heading = f"Warning: {heading}"
            if worst["impact"] == "low" and not self.is_verbose:
                folded.append(heading)
                continue
            facts = cause_and_fix(worst)
            if worst["at"] == worst["site"]:  # The heading has named that line.
                facts = [fact for fact in facts if fact.label != "At"]
            yield heading
            yield _wrapped("  ", [worst["message"]])
            yield from _lines([*facts, *also_broken(group), *self._how_to_repeat(group.findings)])
            yield ""
        if folded:
            yield "These findings have a low impact. Add -v to see their faults and commands."
            yield from (*folded, "")

    def _how_to_repeat(self, findings: Sequence[Data]) -> list[Fact]:
        faults = {kind for finding in findings for kind in finding["faults"]}
        return [
            Fact("Faults", ", ".join(kind for kind in self.kinds if kind in faults)),
            Fact("Rerun", self.command(findings[0]["test"], findings[0]["fault"]), is_code=True),
        ]

    def _table(self, runs: Sequence[SweptRun]) -> Iterator[str]:
        """Puts call sites across and faults down. Faults that fare alike share a row."""
        ranks = list(_SYMBOLS)
        worst: dict[tuple[Site, str, bool], str] = {}
        for run in runs:
            key = run.site, run.fault, run.is_lasting
            worst[key] = max(worst.get(key, ranks[0]), run.outcome, key=ranks.index)

        def symbols(site: Site, kind: str) -> str:
            outcomes = (worst.get((site, kind, is_lasting), "") for is_lasting in (False, True))
            return "".join(_SYMBOLS.get(outcome, "-") for outcome in outcomes)

        sites = sorted({run.site for run in runs})
        for start in range(0, len(sites), len(_COLUMNS)):
            columns = dict(zip(_COLUMNS, sites[start:], strict=False))
            yield from (f"{letter}: {_where(site)}" for letter, site in columns.items())
            yield ""
            yield "  " + "   ".join(columns)
            rows = defaultdict(list)
            for kind in self.kinds:
                rows["  ".join(symbols(site, kind) for site in columns.values())].append(kind)
            yield from (_wrapped(f"  {row}  ", kinds) for row, kinds in rows.items())
            yield ""
        if sites:
            used = set(worst.values()) | {"survived", "failed cleanly", "finding"}
            yield "In each pair of signs, the first is for a fault that strikes one request,"
            yield "and the second is for a fault that lasts from that request on."
            yield from (
                f"  {_SYMBOLS[name]}  {says}" for name, says in _MEANINGS.items() if name in used
            )
            yield from ("  -  The fault does not apply.", "")

    def _gaps(self, results: Sequence[SweepResult]) -> Iterator[str]:
        gaps: dict[str, dict[str, str]] = defaultdict(dict)
        for result in results:
            if result.shortfall:
                what = "Partly swept" if result.runs else "Not swept"
                gaps[f"{what}: {result.shortfall}"][result.test] = result.failed_at
            for run in result.runs:
                if run.reason:
                    gaps[f"Not judged: {run.reason}"][result.test] = ""
        for reason, tests in sorted(gaps.items()):
            yield reason
            named = list(tests)[: None if self.is_verbose else _MAX_NAMED]
            for test in named:
                yield f"  {plain(test)}"
                if tests[test]:
                    yield f"    It failed at {plain(tests[test])}"
            if len(tests) > len(named):
                yield f"  Add -v to see the whole list of {len(tests)}."
        if not all(result.is_included for result in results):
            tests_that_ask = count(len(results), "passing test")
            yield (
                f"The sweep included {sum(result.is_included for result in results)} of the "
                f"{tests_that_ask} that asked a model ({int(included_percent(results))}%)."
            )


def run_counts(results: Iterable[SweepResult]) -> dict[str, int]:
    """How many of the runs that were really made had each outcome."""
    runs = (run for result in results for run in result.runs if not run.is_inferred)
    counts = Counter[str](run.outcome for run in runs)
    return {outcome: counts[outcome] for outcome in _SYMBOLS if counts[outcome]}


def included_percent(results: Sequence[SweepResult]) -> float:
    return 100 * sum(result.is_included for result in results) / len(results)


def report_notes(results: Sequence[SweepResult]) -> Iterator[str]:
    """A report without findings means little unless it says how much was swept."""
    if results:
        included, tests = sum(result.is_included for result in results), len(results)
        yield f"The sweep included {included} of {count(tests, 'passing test')} that asked a model."
    yield from _totals(results)


def _totals(results: Sequence[SweepResult]) -> Iterator[str]:
    if swept := sum(bool(result.runs) for result in results):
        counts = run_counts(results)
        names = {"finding": "with a finding", "known": "with a known finding"}
        parts = ", ".join(f"{n} {names.get(outcome, outcome)}" for outcome, n in counts.items())
        yield f"{count(swept, 'test')} swept in {count(sum(counts.values()), 'run')}: {parts}."


def _failure_order(finding: Data) -> tuple[int, Site, str]:
    return IMPACTS.index(finding["impact"]), Site(**finding["place"]), _name(finding)


def _name(finding: Data) -> str:
    return f"{finding['rule']} ({finding['error']})" if finding["error"] else str(finding["rule"])


def _place(finding: Data) -> str:
    return _where(Site(**finding["place"]))


def _lines(facts: Iterable[Fact], margin: int = 2) -> Iterator[str]:
    return fact_lines(facts, margin=margin, label_width=len("Faults: "))


def _where(site: Site) -> str:
    return plain(f"{site.file}:{site.line} in {site.function}")


def _wrapped(head: str, names: Iterable[str]) -> str:
    return fill(", ".join(names), WIDTH, initial_indent=head, subsequent_indent=" " * len(head))
