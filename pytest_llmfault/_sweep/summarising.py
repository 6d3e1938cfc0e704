"""Turns the trials of one test's sweep into its result, and picks an example of each bug."""

from collections import defaultdict
from collections.abc import Iterator

from pytest_llmfault._explorer.reach import ReachTally
from pytest_llmfault._explorer.trials import Trial
from pytest_llmfault._model.code import Site
from pytest_llmfault._model.findings import Bug, Finding, worst_first
from pytest_llmfault._reports.baseline import BaselineEntry
from pytest_llmfault._reports.findings import Case
from pytest_llmfault._reports.known import KnownFindings, baseline_key, portable
from pytest_llmfault._reports.reach import Reach
from pytest_llmfault._reports.stored import finding_data
from pytest_llmfault._safety.text import plain
from pytest_llmfault._sweep.reruns import Rerun
from pytest_llmfault._sweep.results import BugExample, SweepResult, SweptRun
from pytest_llmfault._sweep.strikes import Strike
from pytest_llmfault._sweep.sweeper import SweptTest
from pytest_llmfault._sweep.verdicts import rate, record_to_show, struck_attempt


class Summariser:
    """Applies the baseline to a sweep, so that all that follows sees only the new findings."""

    def __init__(self, swept: SweptTest, known: KnownFindings | None) -> None:
        self._swept, self._known = swept, known
        self._places: dict[Site | None, Site] = {}
        # A skipped run has the findings of the run that stands for it.
        borrowed = {strike: each.trial for strike, each in swept.skipped.items() if each.trial}
        self._trials = swept.trials | borrowed
        self._new = {strike: self._new_in(trial) for strike, trial in self._trials.items()}
        # For each bug, the runs that show it, each with its worst finding of that bug.
        self._shown_by: dict[Bug, dict[Strike, Finding]] = defaultdict(dict)
        for strike, findings in self._new.items():
            for finding in findings:
                self._shown_by[finding.bug].setdefault(strike, finding)
        self.examples: list[BugExample] = [*map(self._example_of, self._shown_by)]

    def result(self) -> SweepResult:
        """Its findings are in the order of `examples`."""
        swept, findings = self._swept, []
        for strike, case, _ in self.examples:
            faults = dict.fromkeys(run.fault.kind for run in self._shown_by[case.finding.bug])
            added = {
                "test": swept.test.name,
                "place": self._place(case.finding.site)._asdict(),
                "faults": list(faults),
                "fault": strike.fault.kind,
            }
            findings.append(finding_data(case.finding, root=swept.test.own.root) | added)
        return SweepResult(
            test=swept.test.name,
            runs=list(self._runs()),
            findings=findings,
            baseline_entries=self._baseline_entries(),
            reach=self._reach(),
            shortfall=swept.shortfall,
            failed_at=swept.failed_at,
            hosts=sorted(swept.hosts),
            is_cut_short=swept.is_cut_short,
            is_interrupted=swept.is_interrupted,
        )

    def _reach(self) -> Reach:
        """What a skipped run would reach is counted with the test whose run stands for it."""
        own = self._swept.test.own
        tally = ReachTally(str(own.root), own.is_part_of_the_test)
        tally.add(self._swept.control)
        for trial in self._swept.trials.values():
            tally.add(trial.observation.record)
        return tally.reach()

    def _new_in(self, trial: Trial) -> list[Finding]:
        """The findings that the baseline does not accept, worst first."""
        findings = sorted(trial.verdict.findings, key=worst_first)
        if self._known is None:
            return findings
        # A warning is dropped only along with an accepted error of the same rule and line.
        errors = (self._entry_for(error, trial) for error in trial.verdict.failures)
        accepted = set(filter(self._known.covers, errors))
        return [finding for finding in findings if self._entry_for(finding, trial) not in accepted]

    def _baseline_entries(self) -> list[BaselineEntry]:
        if self._known is None:
            return []
        entries = (
            self._entry_for(error, trial)
            for trial in self._trials.values()
            for error in trial.verdict.failures
        )
        return list(dict.fromkeys(entries))

    def _entry_for(self, finding: Finding, trial: Trial) -> BaselineEntry:
        test = self._swept.test
        key = baseline_key(
            finding,
            trial.observation.record,
            finder="sweep",
            root=test.own.root,
            is_test=test.own.holds,
            default_site=self._place(None),
        )
        return BaselineEntry(key, frozenset([_strike_of(trial).fault.kind]), plain(test.name))

    def _example_of(self, bug: Bug) -> BugExample:
        """The explorer's smallest example, unless the baseline accepts the bug in that one."""
        swept = self._swept
        shown_by = self._shown_by[bug]

        def rank(strike: Strike) -> tuple[object, ...]:
            weight = self._trials[strike].weight(bug)
            return worst_first(shown_by[strike]), strike in swept.skipped, weight

        strike = min(shown_by, key=rank)
        finding = shown_by[strike]
        trial = self._trials[strike]
        seen_in = swept.skipped[strike].test if strike in swept.skipped else swept.test.name
        if smallest := swept.examples.get(bug):
            other = next((each for each in self._new_in(smallest) if each.bug == bug), None)
            if other and worst_first(other) == worst_first(finding):
                trial, finding, seen_in = smallest, other, swept.test.name
        record = record_to_show(_rerun_of(trial), trial.verdict)
        case = Case(finding, record, fails=finding.level == "error")
        return BugExample(_strike_of(trial), case, "" if seen_in == swept.test.name else seen_in)

    def _runs(self) -> Iterator[SweptRun]:
        swept = self._swept
        for strike in (*swept.trials, *swept.skipped):
            attempt = swept.control.attempts[strike.request - 1]
            if shown := swept.skipped.get(strike):
                outcome, reason = shown.rating, ""
            else:
                trial = swept.trials[strike]
                attempt = struck_attempt(_rerun_of(trial)) or attempt
                outcome, reason = rate(_rerun_of(trial), trial.verdict)
            if outcome == "finding" and all(each.level != "error" for each in self._new[strike]):
                outcome = "known"
            yield SweptRun(
                site=self._place(attempt.site),
                target=f"{attempt.provider}/{attempt.model}",
                fault=strike.fault.kind,
                is_lasting=strike.fault.times is None,
                outcome=outcome,
                reason=reason,
                is_inferred=shown is not None,
            )

    def _place(self, site: Site | None) -> Site:
        if site not in self._places:
            own = self._swept.test.own
            unknown = Site(str(own.module), 0, "a library's thread or task")
            self._places[site] = portable(site or unknown, own.root)
        return self._places[site]


def _strike_of(trial: Trial) -> Strike:
    strike = Strike.of(trial.observation.scenario)
    assert strike  # A scenario of any other form is never judged to have a finding.
    return strike


def _rerun_of(trial: Trial) -> Rerun:
    assert isinstance(trial.observation, Rerun)
    return trial.observation
