"""A sweep's results, for people to read."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from textwrap import fill

from pytest_llmfault._analysis.wording import count
from pytest_llmfault._model.code import Site
from pytest_llmfault._model.findings import IMPACTS, Impact, is_at_least
from pytest_llmfault._reports import plain
from pytest_llmfault._reports.findings import WIDTH, impact_text, outside_warning
from pytest_llmfault._specs import all_rules
from pytest_llmfault._sweep.results import CellResult, Occurrence, Problem, SweepResult

# These run from best to worst. A cell shows the worst of its runs.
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
class Summary:
    kinds: Sequence[str]
    accepts: Callable[[Problem, str], bool]
    command: Callable[[str, str], str]  # It gives the command for one test and one kind of fault.
    fail_on: Impact = "low"
    is_verbose: bool = False

    def outcome(self, run: CellResult) -> str:
        is_new = any(self._is_new(problem, run) for problem in run.problems)
        return "known" if run.outcome == "finding" and not is_new else run.outcome

    def tally(self, results: Iterable[SweepResult]) -> dict[str, int]:
        runs = (run for result in results for run in result.runs if not run.is_inferred)
        counts = Counter(map(self.outcome, runs))
        return {outcome: counts[outcome] for outcome in _SYMBOLS if counts[outcome]}

    def failure(self, result: SweepResult) -> str:
        """Explains why the sweep of this test fails, or returns "" if it does not."""
        bugs = self._bugs([result], self._fails)
        if not bugs:
            return ""
        texts = {p.case: p.text for _, _, p in result.occurrences() if p.text}
        firsts = (first.problem for first, *_ in bugs)
        sections = ["; ".join(f"{each.name} at {_where(each.place)}" for each in firsts)]
        for occurrences in bugs:
            worst = occurrences[0].problem
            text = texts[worst.case]
            details = "\n".join(self._details(occurrences, ""))
            sections.append(f"{text}\n\n{details}")
        return "\n\n".join(sections)

    def summary(self, results: Iterable[SweepResult]) -> Iterator[str]:
        results = sorted(results, key=lambda result: result.test)
        yield from self._findings(results)
        yield from self._table([run for result in results for run in result.runs])
        if hosts := {host for result in results for host in result.hosts}:
            yield from (_wrapped("Warning: ", [outside_warning("The sweep", hosts)]), "")
        yield from self._gaps(results)
        if alike := sum(result.alike for result in results):
            yield fill(
                f"The sweep skipped {count(alike, 'run')} as alike: where no request follows "
                "a fault, it makes no difference whether that fault lasts.",
                WIDTH,
            )
        if swept := sum(bool(result.runs) for result in results):
            tally = self.tally(results)
            names = {"finding": "with a finding", "known": "with a known finding"}
            parts = ", ".join(f"{n} {names.get(outcome, outcome)}" for outcome, n in tally.items())
            yield f"{count(swept, 'test')} swept in {count(sum(tally.values()), 'run')}: {parts}."

    def _is_new(self, problem: Problem, run: CellResult) -> bool:
        return not problem.is_warning and not self.accepts(problem, run.fault)

    def _fails(self, problem: Problem, run: CellResult) -> bool:
        return self._is_new(problem, run) and is_at_least(problem.impact, self.fail_on)

    def _bugs(
        self, results: Iterable[SweepResult], is_wanted: Callable[[Problem, CellResult], bool]
    ) -> list[list[Occurrence]]:
        """Groups the occurrences by bug. The worst comes first, in each group and among them."""
        bugs = defaultdict(list)
        occurrences = (each for result in results for each in result.occurrences())
        for each in sorted(occurrences, key=lambda each: (_rank(each), each.run.is_inferred)):
            if is_wanted(each.problem, each.run):
                bugs[each.problem.bug].append(each)
        return sorted(bugs.values(), key=lambda group: (_rank(group[0]), group[0].problem.bug))

    def _findings(self, results: Sequence[SweepResult]) -> Iterator[str]:
        folded = []
        for occurrences in self._bugs(results, lambda p, run: p.is_warning or self._is_new(p, run)):
            problem, rule = occurrences[0].problem, all_rules()[occurrences[0].problem.rule]
            tests = count(len({occurrence.test for occurrence in occurrences}), "test")
            heading = f"{_where(problem.place)}: {problem.name}"
            heading = f"Warning: {heading}" if problem.is_warning else f"{heading}, in {tests}"
            if problem.impact == "low" and not self.is_verbose:
                folded.append(heading)
                continue
            yield heading
            yield _wrapped("  ", [rule.message])
            yield f"  Impact: {plain(impact_text(problem.impact, problem.owner))}"
            if problem.at and problem.at != problem.place:
                yield f"  At:     {_where(problem.at)}"
            yield _wrapped("  Fix:    ", [rule.fix])
            yield from (*self._details(occurrences, "  "), "")
        if folded:
            yield "These findings have a low impact. Add -v to see their faults and commands."
            yield from (*folded, "")

    def _details(self, occurrences: Sequence[Occurrence], margin: str) -> Iterator[str]:
        shown = {occurrence.run.fault for occurrence in occurrences}
        yield _wrapped(f"{margin}Faults: ", (kind for kind in self.kinds if kind in shown))
        test, run, _ = occurrences[0]
        yield f"{margin}Rerun:  {plain(self.command(test, run.fault))}"

    def _table(self, runs: Sequence[CellResult]) -> Iterator[str]:
        """Puts call sites across and faults down. Faults that fare alike share a row."""
        ranks = list(_SYMBOLS)
        worst: dict[tuple[Site, str, bool], str] = {}
        for run in runs:
            key = run.site, run.fault, run.for_good
            worst[key] = max(worst.get(key, ranks[0]), self.outcome(run), key=ranks.index)

        def cell(site: Site, kind: str) -> str:
            outcomes = (worst.get((site, kind, for_good), "") for for_good in (False, True))
            return "".join(_SYMBOLS.get(outcome, "-") for outcome in outcomes)

        sites = sorted({run.site for run in runs})
        for start in range(0, len(sites), len(_COLUMNS)):
            columns = dict(zip(_COLUMNS, sites[start:], strict=False))
            yield from (f"{letter}: {_where(site)}" for letter, site in columns.items())
            yield ""
            yield "  " + "   ".join(columns)
            rows = defaultdict(list)
            for kind in self.kinds:
                rows["  ".join(cell(site, kind) for site in columns.values())].append(kind)
            yield from (_wrapped(f"  {cells}  ", kinds) for cells, kinds in rows.items())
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


def included_percent(results: Sequence[SweepResult]) -> float:
    return 100 * sum(result.is_included for result in results) / len(results)


def _rank(occurrence: Occurrence) -> tuple[int, bool]:
    return IMPACTS.index(occurrence.problem.impact), occurrence.problem.is_warning


def _where(site: Site) -> str:
    return plain(f"{site.file}:{site.line} in {site.function}")


def _wrapped(head: str, names: Iterable[str]) -> str:
    return fill(", ".join(names), WIDTH, initial_indent=head, subsequent_indent=" " * len(head))
