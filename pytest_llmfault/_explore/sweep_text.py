"""A sweep's results, for people to read."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from textwrap import fill
from typing import NamedTuple

from pytest_llmfault._checks import all_rules
from pytest_llmfault._checks.rules import count
from pytest_llmfault._explore.sweep_results import Place, Problem, Run, Swept
from pytest_llmfault._reports import plain

# From best to worst: a cell shows the worst of its runs.
_SYMBOLS = {
    "survived": ".",
    "failed cleanly": "x",
    "not judged": "?",
    "known": "k",
    "finding": "F",
}
_COLUMNS = "ABCDEFGH"
_MAX_NAMED = 5


class Sighting(NamedTuple):
    test: str
    run: Run
    problem: Problem


@dataclass(frozen=True)
class Text:
    kinds: Sequence[str]
    accepts: Callable[[Problem, str], bool]
    command: Callable[[str, str], str]  # that reruns a test with a kind of fault
    width: int = 96

    def outcome(self, run: Run) -> str:
        is_new = any(self._is_new(problem, run) for problem in run.problems)
        return "known" if run.outcome == "finding" and not is_new else run.outcome

    def tally(self, results: Iterable[Swept]) -> dict[str, int]:
        counts = Counter(self.outcome(run) for swept in results for run in swept.runs)
        return {outcome: counts[outcome] for outcome in _SYMBOLS if counts[outcome]}

    def failure(self, swept: Swept) -> str:
        """Why the sweep of this test fails. Empty if it does not."""
        bugs = self._bugs([swept], self._is_new)
        if not bugs:
            return ""
        texts = {p.bug: (run, p.text) for run in swept.runs for p in run.problems if p.text}
        sections = ["; ".join(f"{s[0].problem.name} at {s[0].problem.place}" for s in bugs)]
        for sightings in bugs:
            run, text = texts[sightings[0].problem.bug]
            lasting = "for good, from" if run.for_good else "once, at"
            details = "\n".join(self._details(sightings, ""))
            sections.append(
                f"With {run.fault} {lasting} request {run.request}:\n{text}\n\n{details}"
            )
        return "\n\n".join(sections)

    def summary(self, results: Iterable[Swept]) -> Iterator[str]:
        results = sorted(results, key=lambda swept: swept.test)
        yield from self._table([run for swept in results for run in swept.runs])
        for sightings in self._bugs(results, self._is_new):
            problem = sightings[0].problem
            tests = count(len({sighting.test for sighting in sightings}), "test")
            yield f"{problem.place}: {problem.name}, in {tests}"
            yield f"  {all_rules()[problem.rule].message}"
            yield from self._details(sightings, "  ")
            yield ""
        yield from self._warnings(results)
        yield from self._gaps(results)
        if swept := sum(bool(swept.runs) for swept in results):
            tally = self.tally(results)
            names = {"finding": "with a finding", "known": "with a known finding"}
            parts = ", ".join(f"{n} {names.get(outcome, outcome)}" for outcome, n in tally.items())
            yield f"{count(swept, 'test')} swept in {count(sum(tally.values()), 'run')}: {parts}."

    def _is_new(self, problem: Problem, run: Run) -> bool:
        return not problem.is_warning and not self.accepts(problem, run.fault)

    def _bugs(
        self, results: Iterable[Swept], is_wanted: Callable[[Problem, Run], bool]
    ) -> list[list[Sighting]]:
        bugs = defaultdict(list)
        for swept in results:
            for run in swept.runs:
                for problem in run.problems:
                    if is_wanted(problem, run):
                        bugs[problem.bug].append(Sighting(swept.test, run, problem))
        return [bugs[bug] for bug in sorted(bugs)]

    def _warnings(self, results: Iterable[Swept]) -> Iterator[str]:
        places = defaultdict(list)
        for sightings in self._bugs(results, lambda problem, _: problem.is_warning):
            places[sightings[0].problem.rule].append(sightings[0].problem.place)
        for name in sorted(places):
            yield from (f"Warning: {place}: {name}" for place in places[name])
            yield self._wrapped("  ", [all_rules()[name].message])
            yield self._wrapped("  Fix:    ", [all_rules()[name].fix])
            yield ""

    def _details(self, sightings: Sequence[Sighting], margin: str) -> Iterator[str]:
        shown = {sighting.run.fault for sighting in sightings}
        yield self._wrapped(f"{margin}Faults: ", (kind for kind in self.kinds if kind in shown))
        yield f"{margin}Rerun:  {plain(self.command(sightings[0].test, sightings[0].run.fault))}"

    def _wrapped(self, head: str, names: Iterable[str]) -> str:
        hanging = " " * len(head)
        width = max(self.width, len(head) + 30)
        return fill(", ".join(names), width, initial_indent=head, subsequent_indent=hanging)

    def _table(self, runs: Sequence[Run]) -> Iterator[str]:
        """Call sites across and faults down, with the faults that fare alike on one row."""
        ranks = list(_SYMBOLS)
        worst: dict[tuple[Place, str, bool], str] = {}
        for run in runs:
            key = run.site, run.fault, run.for_good
            worst[key] = max(worst.get(key, ranks[0]), self.outcome(run), key=ranks.index)

        def cell(site: Place, kind: str) -> str:
            outcomes = (worst.get((site, kind, for_good), "") for for_good in (False, True))
            return "".join(_SYMBOLS.get(outcome, "-") for outcome in outcomes)

        sites = sorted({run.site for run in runs})
        for start in range(0, len(sites), len(_COLUMNS)):
            columns = dict(zip(_COLUMNS, sites[start:], strict=False))
            yield from (f"{letter}: {site}" for letter, site in columns.items())
            yield ""
            yield "  " + "   ".join(columns)
            rows = defaultdict(list)
            for kind in self.kinds:
                rows["  ".join(cell(site, kind) for site in columns.values())].append(kind)
            yield from (self._wrapped(f"  {cells}  ", kinds) for cells, kinds in rows.items())
            yield ""
        if sites:
            used = set(worst.values()) | {"survived", "failed cleanly", "finding"}
            legend = [f"{symbol} {name}" for name, symbol in _SYMBOLS.items() if name in used]
            yield "Each cell shows a blip, then the fault for good:"
            yield f"  {'   '.join(legend)}   - does not apply"
            yield ""

    def _gaps(self, results: Iterable[Swept]) -> Iterator[str]:
        gaps: dict[str, dict[str, None]] = defaultdict(dict)
        for swept in results:
            if swept.shortfall:
                what = "Partly swept" if swept.runs else "Not swept"
                gaps[f"{what}: {swept.shortfall}"][swept.test] = None
            for run in swept.runs:
                if run.reason:
                    gaps[f"Not judged: {run.reason}"][swept.test] = None
        for reason, tests in sorted(gaps.items()):
            yield reason
            yield from (f"  {plain(test)}" for test in list(tests)[:_MAX_NAMED])
            if len(tests) > _MAX_NAMED:
                yield f"  and {len(tests) - _MAX_NAMED} more"
