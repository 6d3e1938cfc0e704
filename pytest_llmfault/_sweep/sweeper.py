"""Reruns one test with each fault at each of its requests."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from pytest_llmfault import _wire, faults
from pytest_llmfault._analysis.wording import count
from pytest_llmfault._explorer.executor import Executor
from pytest_llmfault._explorer.explorer import Explorer, SearchMode
from pytest_llmfault._explorer.trials import Trial
from pytest_llmfault._model import faults as effects
from pytest_llmfault._model.catalogue import is_selected, plain_faults, selectors
from pytest_llmfault._model.code import Site
from pytest_llmfault._model.errors import StateLeak
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.faults import Fault, has_trait
from pytest_llmfault._model.findings import Bug, Impact
from pytest_llmfault._simulation.simulation import Simulation
from pytest_llmfault._specs import Policy
from pytest_llmfault._subjects.program import finish
from pytest_llmfault._subjects.subject import Conditions
from pytest_llmfault._sweep.alike.precedents import Precedents, Shown
from pytest_llmfault._sweep.alike.skipper import Skipper
from pytest_llmfault._sweep.reruns import RerunnableTest
from pytest_llmfault._sweep.state import RerunWatch, Unsweepable
from pytest_llmfault._sweep.strikes import Strike
from pytest_llmfault._sweep.verdicts import RerunJudge

_MODE = SearchMode(name="sweep", tries_recovery=False, shrinks_to_other_faults=False)
# The work grows with the square of a test's requests.
MAX_REQUESTS_PER_SITE = 20
# This is longer than a first backoff, and short enough for the SDKs to honour.
_RETRY_AFTER = 30
_PROVIDER_FAILURES = (
    effects.ErrorStatus,
    effects.NoResponse,
    effects.BadBody,
    effects.Trickle,
    effects.StreamBreak,
    effects.ReplyEdit,
)


def chosen_faults(names: Sequence[str]) -> list[Fault]:
    """The faults that `names` select: kinds, severities, `resend` values or "all"."""
    every = [
        faults.rate_limit(retry_after=_RETRY_AFTER)
        if has_trait(fault, "counts_requests")
        else fault
        for fault in plain_faults()
        if isinstance(fault.effect, _PROVIDER_FAILURES)
    ]
    for name in selectors(name for name in names if name != "all"):
        if not any(is_selected(fault, (name,)) for fault in every):
            raise ValueError(f"{name!r} cannot be swept: inject it with the llm_faults marker.")
    return [fault for fault in every if "all" in names or is_selected(fault, tuple(names))]


@dataclass
class SweptTest:
    """All that the sweep of one test has seen."""

    test: RerunnableTest
    control: Record = field(default_factory=Record)
    trials: dict[Strike, Trial] = field(default_factory=dict)  # of the planned runs that were made
    skipped: dict[Strike, Shown] = field(default_factory=dict)  # with what stands for each
    examples: dict[Bug, Trial] = field(default_factory=dict)  # the smallest run for each bug
    shortfall: str = ""  # why some or all of the runs are missing
    failed_at: str = ""  # A rerun without a fault failed at this line.
    hosts: Collection[str] = ()
    is_cut_short: bool = False
    is_interrupted: bool = False  # by Ctrl-C


class Sweeper:
    """Sweeps one test after another. The default sweep keeps what each shows, for those to come."""

    def __init__(
        self, chosen: Sequence[Fault], fail_on: Impact | None, *, skips_alike: bool
    ) -> None:
        self._faults = chosen
        self._fail_on = fail_on
        self._precedents = Precedents() if skips_alike else None
        self._confirmed: set[Bug] = set()  # Each has been shrunk, and has come again in a replay.
        self._last_end: float = 0

    def sweep(self, test: RerunnableTest, simulation: Simulation) -> SweptTest:
        executor = Executor(test, Conditions(simulation))
        watch = RerunWatch(executor, test, self._last_end)
        swept = SweptTest(test, hosts=watch.hosts)
        try:
            self._sweep(executor, watch, swept)
        except Unsweepable as error:
            return SweptTest(test, shortfall=error.reason, failed_at=error.line)
        except KeyboardInterrupt:
            swept.shortfall = f"it was interrupted after {count(len(swept.trials), 'run')}"
            swept.is_cut_short = swept.is_interrupted = True
        self._last_end = watch.last_end
        return swept

    def _sweep(self, executor: Executor, watch: RerunWatch, swept: SweptTest) -> None:
        test = swept.test
        test.is_compared = lambda strike: self._precedents is not None
        control = watch.find_control()
        test.is_compared = lambda strike: False
        swept.control = control.record
        judge = RerunJudge(control, test.own, executor.project.ignore, self._fail_on)
        test.swept_requests, swept.shortfall = _requests_to_break(control.record)
        strikes = [each for n in test.swept_requests for each in self._strikes(control.record, n)]
        if test.swept_requests and not strikes:
            swept.shortfall = "none of the chosen faults applies to its requests"
        skipper = Skipper(self._precedents, test, control, judge)
        if stand_ins := skipper.stand_ins_for_all(strikes):
            swept.skipped = stand_ins
            return
        judge.returns.add_second_run(watch.second_healthy_rerun())
        test.is_compared = skipper.needs_footprint

        def explore() -> None:
            explorer = Explorer(executor, Policy(), _MODE, watch, judge)
            explorer.controls.adopt(control)
            _make_runs(explorer, skipper, strikes, swept)
            self._confirm(explorer, watch)
            swept.examples = explorer.trials.examples

        try:
            try:
                explore()
            except StateLeak:
                # What the runs have shown depends on state, so they stand for no others.
                skipper.compare_no_more()
                if not watch.clear():
                    raise
                watch.carefully = True
                explore()
        except StateLeak as leak:
            if len(swept.trials) + len(swept.skipped) < len(strikes):
                done = f"it stopped after {len(swept.trials)} of {len(strikes)} runs"
                swept.shortfall, swept.is_cut_short = f"{done}, because {leak}", True

    def _confirm(self, explorer: Explorer, watch: RerunWatch) -> None:
        """Shrinks each bug, and shows that its own fault causes it, with no earlier one's help."""
        examples = explorer.trials.examples
        watch.require_clean()
        if self._precedents is not None:
            for bug in self._confirmed & examples.keys():
                del examples[bug]
        finish(explorer.shrink_failures())
        for bug, example in examples.items():
            watch.require_clean()
            if not watch.carefully and not finish(explorer.recurs(bug)):
                raise StateLeak(f"{Strike.of(example.observation.scenario)} depends on another.")
        watch.require_clean()
        self._confirmed |= examples.keys()

    def _strikes(self, control: Record, number: int) -> Iterator[Strike]:
        request = control.attempts[number - 1].request
        for fault in self._faults:
            if _wire.why_inapplicable(request, fault) is None:
                yield Strike(number, fault)
                yield Strike(number, fault).lasting


def _make_runs(
    explorer: Explorer, skipper: Skipper, strikes: Sequence[Strike], swept: SweptTest
) -> None:
    swept.trials, swept.skipped = {}, {}
    for strike in skipper.in_best_order(strikes):
        if shown := skipper.stand_in(strike):
            swept.skipped[strike] = shown
        else:
            trial = finish(explorer.attempt(strike.scenario))
            assert trial
            swept.trials[strike] = trial
            skipper.note(strike, trial)


def _requests_to_break(control: Record) -> tuple[list[int], str]:
    """The healthy requests. A test of a recorded error has none, and that error is replaced."""
    numbered = list(enumerate(control.attempts, 1))
    chosen = [(number, each) for number, each in numbered if each.fault is None]
    chosen = chosen or [(n, each) for n, each in numbered if each.source and not each.sdk_retry]
    if not chosen:
        return [], "it injects a fault into each of its requests already"
    seen: Counter[Site | None] = Counter()
    numbers = []
    for number, attempt in chosen:
        seen[attempt.site] += 1
        if seen[attempt.site] <= MAX_REQUESTS_PER_SITE:
            numbers.append(number)
    if len(numbers) < len(chosen):
        return numbers, f"only the first {MAX_REQUESTS_PER_SITE} requests of a line are swept"
    return numbers, ""
