"""Reruns one test with each fault at each of its requests."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

from pytest_llmfault import _wire, faults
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
from pytest_llmfault._sweep.reruns import Rerun, RerunnableTest
from pytest_llmfault._sweep.state import RerunWatch, Unsweepable
from pytest_llmfault._sweep.strikes import Strike
from pytest_llmfault._sweep.verdicts import RerunJudge, rate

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
    judge: RerunJudge | None = None  # None if the test could not be swept at all.
    control: Record = field(default_factory=Record)
    trials: dict[Strike, Trial] = field(default_factory=dict)  # of the planned runs, in order
    # Runs that were skipped, each with the one that has shown what it would.
    skipped: dict[Strike, Strike] = field(default_factory=dict)
    examples: dict[Bug, Trial] = field(default_factory=dict)  # the smallest run for each bug
    shortfall: str = ""  # why some or all of the runs are missing
    failed_at: str = ""  # A rerun without a fault failed at this line.
    hosts: Collection[str] = ()
    is_cut_short: bool = False


class Sweeper:
    """Sweeps each test by itself, since any value may make another test fare differently."""

    def __init__(
        self, chosen: Sequence[Fault], fail_on: Impact | None, *, skips_alike: bool
    ) -> None:
        self._faults = chosen
        self._fail_on = fail_on
        self._skips_alike = skips_alike
        self._last_end: float = 0

    def sweep(self, test: RerunnableTest, simulation: Simulation) -> SweptTest:
        executor = Executor(test, Conditions(simulation))
        watch = RerunWatch(executor, test, self._last_end)
        try:
            control = watch.find_control()
            judge = RerunJudge(control, test.own, simulation.project.ignore, self._fail_on)
            judge.returns.add_second_run(watch.second_healthy_rerun())
        except Unsweepable as error:
            return SweptTest(test, shortfall=error.reason, failed_at=error.line)
        requests, shortfall = _requests_to_break(control.record)
        test.swept_requests = requests
        strikes = [each for number in requests for each in self._strikes(control.record, number)]
        if requests and not strikes:
            shortfall = "none of the chosen faults applies to its requests"
        swept = SweptTest(test, judge, control.record, shortfall=shortfall, hosts=watch.hosts)

        def explore() -> None:
            explorer = Explorer(executor, Policy(), _MODE, watch, judge)
            explorer.controls.adopt(control)
            self._explore(explorer, watch, strikes, swept)

        try:
            _starting_again_if_state_leaks(explore, watch)
        except StateLeak as leak:
            if len(swept.trials) + len(swept.skipped) < len(strikes):
                done = f"it stopped after {len(swept.trials)} of {len(strikes)} runs"
                swept.shortfall, swept.is_cut_short = f"{done}, because {leak}", True
        self._last_end = watch.last_end
        return swept

    def _explore(
        self, explorer: Explorer, watch: RerunWatch, strikes: Sequence[Strike], swept: SweptTest
    ) -> None:
        swept.trials, swept.skipped = {}, {}
        for strike in strikes:
            if strike in swept.skipped:
                continue
            trial = finish(explorer.attempt(strike.scenario))
            assert trial
            swept.trials[strike] = trial
            if self._skips_alike and strike.fault.times and _is_last_request(strike, trial):
                swept.skipped[strike.lasting] = strike
        watch.require_clean()
        finish(explorer.shrink_failures())
        for bug, example in explorer.trials.examples.items():
            watch.require_clean()
            # A finding counts only once its own fault has shown it, with no earlier one's help.
            if not watch.carefully and not finish(explorer.recurs(bug)):
                raise StateLeak(f"{Strike.of(example.observation.scenario)} depends on another.")
        watch.require_clean()
        swept.examples = explorer.trials.examples

    def _strikes(self, control: Record, number: int) -> Iterator[Strike]:
        request = control.attempts[number - 1].request
        for fault in self._faults:
            if _wire.why_inapplicable(request, fault) is None:
                yield Strike(number, fault)
                yield Strike(number, fault).lasting


def _starting_again_if_state_leaks(explore: Callable[[], None], watch: RerunWatch) -> None:
    try:
        explore()
    except StateLeak:
        if not watch.clear():
            raise
        watch.carefully = True
        explore()


def _is_last_request(strike: Strike, trial: Trial) -> bool:
    """If no request follows the faulted one, a fault that lasts would play out the same."""
    rerun = trial.observation
    assert isinstance(rerun, Rerun)
    is_judged = rate(rerun, trial.verdict)[0] != "not judged"
    return is_judged and len(rerun.record.attempts) == strike.request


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
