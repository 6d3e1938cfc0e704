"""`--llmfault-sweep`. The reruns come after the last ordinary test, so they cannot affect one.

Each process sweeps the tests that it ran, and sends one more report for each. The process that
owns the terminal gathers the reports.
"""

import itertools
import json
import shlex
import sys
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import pytest

from pytest_llmfault._analysis.wording import count
from pytest_llmfault._clock import real_monotonic
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._plugin import pytest_private
from pytest_llmfault._plugin.baseline import BaselineKeeper
from pytest_llmfault._plugin.reports.gathering import ENTRY
from pytest_llmfault._plugin.state import NOTES, PROJECT, command_for, name_of
from pytest_llmfault._plugin.sweep.reruns import Reruns, clean_up
from pytest_llmfault._plugin.sweep.watch import RequestWatcher, Watched
from pytest_llmfault._reports.reach import merged, why_too_low
from pytest_llmfault._safety.text import plain, plain_lines
from pytest_llmfault._sweep.offline import offline
from pytest_llmfault._sweep.report import sweep_entry
from pytest_llmfault._sweep.results import SweepResult
from pytest_llmfault._sweep.summarising import Summariser
from pytest_llmfault._sweep.sweeper import Sweeper, SweptTest, chosen_faults
from pytest_llmfault._sweep.text import SweepText, included_percent, report_notes, run_counts
from pytest_llmfault._workspace import Workspace

_Location = tuple[str, int | None, str]

_FLAG = "--llmfault-sweep"
_NOTHING = (
    "Nothing was swept, so this run says nothing about faults. A sweep needs a passing test that "
    "sends an LLM request over HTTP, in this process: an SDK that is replaced by a mock sends none."
)


def register(config: pytest.Config) -> None:
    faults = _faults(config)
    if not 0 <= (least := config.option.llmfault_min_swept) <= 100:
        raise pytest.UsageError(f"--llmfault-min-swept={least:g} must be from 0 to 100.")
    if any(config.getoption(flag, False) for flag in ("collectonly", "setuponly", "setupplan")):
        return

    keeper: BaselineKeeper | None = config.pluginmanager.get_plugin("llmfault-baseline")

    text = SweepText(
        [fault.kind for fault in faults],
        partial(_command, config),
        config.option.llmfault_fail_on or "low",
        is_verbose=config.option.verbose > 0,
    )
    config.pluginmanager.register(_SweepRunner(config, faults, text, keeper))
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_SweepReporter(config, text, keeper))


def _faults(config: pytest.Config) -> list[Fault]:
    value: str | Literal[True] = config.option.llmfault_sweep
    if value is True:
        return chosen_faults(["all"])
    is_path = value and (config.invocation_params.dir / value.partition("::")[0]).exists()
    advice = pytest.UsageError(
        f"{_FLAG} took the path {value!r} for its KINDS. Put the path first: "
        f"pytest {shlex.quote(value)} {_FLAG}"
    )
    if is_path and (_FLAG, value) in pairwise(config.invocation_params.args):
        raise advice
    try:
        return chosen_faults([name.strip() for name in value.split(",")])
    except ValueError as error:
        raise advice if is_path else pytest.UsageError(f"{_FLAG}: {error}") from None


def _command(config: pytest.Config, test: str, kind: str) -> str:
    return command_for(config, test, f"{_FLAG}={kind}")


class _SweepRunner:
    def __init__(
        self,
        config: pytest.Config,
        faults: Sequence[Fault],
        text: SweepText,
        keeper: BaselineKeeper | None,
    ) -> None:
        self._config = config
        self._text = text
        self._known = keeper.known if keeper else None
        skips_alike = config.option.llmfault_sweep is True
        self._sweeper = Sweeper(faults, config.option.llmfault_fail_on, skips_alike=skips_alike)
        self._watch = RequestWatcher(config.stash[PROJECT])
        config.pluginmanager.register(self._watch)
        config.add_cleanup(self._watch.close)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        result = yield
        self._config.pluginmanager.unregister(self._watch)
        if self._watch.found and not (session.shouldfail or session.shouldstop):
            failures, most = session.testsfailed, self._config.getoption("maxfail") or 0
            with (
                Workspace(is_search=True),
                offline(self._config.stash[PROJECT]) as self._simulation,
                ExitStack() as exits,
            ):
                exits.callback(clean_up, session)
                for watched in self._watch.found.values():
                    if 0 < most <= failures:
                        break
                    failures += self._sweep_and_log(watched)
        return result

    def _sweep_and_log(self, watched: Watched) -> bool:
        """Returns whether the sweep of this test fails."""
        item = watched.item
        test = name_of(item)
        nodeid = test.replace("::", "::llmfault-sweep::", 1)
        location = (*item.location[:2], f"llmfault-sweep.{item.location[2]}")
        item.ihook.pytest_runtest_logstart(nodeid=nodeid, location=location)
        started = real_monotonic()
        if watched.exemption:
            swept, examples = None, []
            result = SweepResult(test=test, shortfall=watched.exemption)
        else:
            swept = self._sweep(watched)
            summariser = Summariser(swept, self._known)
            result, examples = summariser.result(), summariser.examples
        failure, seconds = self._text.failure(result, examples), real_monotonic() - started
        setup, call, teardown = self._reports(nodeid, location, result, failure, seconds)
        collector = self._config.pluginmanager.get_plugin("llmfault-collector")
        if collector and swept and result.runs:
            entry = sweep_entry(
                swept,
                result,
                examples,
                name=nodeid,
                outcome=call.outcome,
                mask=collector.mask,
                command=partial(self._text.command, test),
            )
            setattr(call, ENTRY, json.dumps(entry))
        for report in setup, call, teardown:
            pytest_private.log_late_report(item, report)
        item.ihook.pytest_runtest_logfinish(nodeid=nodeid, location=location)
        if swept and swept.is_interrupted:
            raise KeyboardInterrupt
        return call.failed

    def _sweep(self, watched: Watched) -> SweptTest:
        item, runs = watched.item, itertools.count(1)
        assert isinstance(item, pytest.Function)
        reruns = Reruns(item, watched, lambda: self._show(f" run {next(runs)}"))
        try:
            with reruns.active():
                return self._sweeper.sweep(reruns, self._simulation)
        finally:
            self._show(" " * 20)  # This erases the progress text.

    def _show(self, text: str) -> None:
        """Bypasses pytest's writer, which would count the text towards the line's width."""
        if not hasattr(self._config, "workerinput") and sys.stdout.isatty():
            print(text, end="\b" * len(text), flush=True)

    def _reports(
        self, nodeid: str, location: _Location, result: SweepResult, failure: str, seconds: float
    ) -> list[pytest.TestReport]:
        outcome: Literal["passed", "failed", "skipped"] = "passed"
        why: str | tuple[str, int, str] | None = None
        if failure:
            outcome, why = "failed", failure
        elif not result.runs:
            where = str(self._config.rootpath / location[0]), (location[1] or 0) + 1
            outcome, why = "skipped", (*where, f"not swept: {result.shortfall}")
        tally = run_counts([result])
        properties: list[tuple[str, object]] = [
            (f"llmfault_{name.replace(' ', '_')}", number) for name, number in tally.items()
        ]
        if result.alike:
            properties.append(("llmfault_alike", result.alike))
        if result.shortfall:
            properties.append(("llmfault_shortfall", result.shortfall))
        report = partial(pytest.TestReport, nodeid, location, {}, user_properties=properties)
        return [
            report("passed", None, "setup"),
            report(outcome, why, "call", duration=seconds, llmfault_swept=result.to_json()),
            report("passed", None, "teardown"),
        ]


class _SweepReporter:
    def __init__(
        self, config: pytest.Config, text: SweepText, keeper: BaselineKeeper | None
    ) -> None:
        self._config = config
        self._text = text
        self._keeper = keeper
        self._session: pytest.Session | None = None
        self._awaited: set[str] = set()
        self._results: list[SweepResult] = []
        self._notes: list[str] = []

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "llmfault_swept"):
            self._results.append(SweepResult.from_json(report.llmfault_swept))
        elif hasattr(report, "llmfault_awaits_sweep") and self._session:
            self._awaited.add(report.llmfault_awaits_sweep)
            self._session.testscollected += 1  # pytest's percentage must include the sweep.

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: Any) -> tuple[str, str, str] | None:
        # Only a sweep that fails is counted among the tests.
        if not hasattr(report, "llmfault_swept") or report.failed:
            return None
        return ("", ".", "SWEPT") if report.passed else ("", "s", "NOT SWEPT")

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        status = pytest.ExitCode
        finished = {result.test for result in self._results if not result.is_interrupted}
        if missing := self._awaited - finished:
            self._notes.append(
                f"The sweep was cut short, with {count(len(missing), 'test')} to go."
            )
            session.exitstatus = session.exitstatus or status.INTERRUPTED
        elif session.exitstatus not in (status.OK, status.TESTS_FAILED):
            return
        elif not any(result.runs for result in self._results):
            self._notes.append(_NOTHING)
            session.exitstatus = session.exitstatus or status.NO_TESTS_COLLECTED
        else:
            self._conclude(session)
        self._config.stash.setdefault(NOTES, []).extend(
            [*report_notes(self._results), *self._notes]
        )

    def _conclude(self, session: pytest.Session) -> None:
        status = pytest.ExitCode
        if included_percent(self._results) < (least := self._config.option.llmfault_min_swept):
            self._notes.append(f"The run fails, because --llmfault-min-swept asks for {least:g}%.")
            session.exitstatus = status.TESTS_FAILED
        reach = merged(result.reach for result in self._results)
        least = self._config.stash[PROJECT].min_reach
        if too_low := why_too_low(reach, least, "--llmfault-min-reach"):
            self._notes.append(too_low)
            session.exitstatus = status.TESTS_FAILED
        if self._keeper:
            searched = self._keeper.searched
            searched.swept_kinds = self._text.kinds
            for result in self._results:
                searched.found += result.baseline_entries
                if result.is_complete:
                    searched.tests.add(("sweep", plain(result.test)))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        lines = [*self._text.summary(self._results), *self._notes]
        if lines:
            terminalreporter.section("llmfault sweep")
            terminalreporter.write_line(plain_lines("\n".join(lines)))
