"""A test as a subject, and what is observed when it is run again."""

import itertools
import random
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from pytest_llmfault._model.code import Definition, Raised
from pytest_llmfault._model.errors import Inapplicable
from pytest_llmfault._model.events import Attempt, Call, Record
from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.observations import Observation
from pytest_llmfault._model.scenarios import Scenario
from pytest_llmfault._model.snapshots import Reader, Snapshot
from pytest_llmfault._model.targets import Target
from pytest_llmfault._provider import Provider
from pytest_llmfault._provider.exceptions import as_raised
from pytest_llmfault._provider.recorder import recorder_of
from pytest_llmfault._provider.sites import Sources
from pytest_llmfault._specs.defaults.behaviour import bug_in
from pytest_llmfault._subjects.subject import Conditions, OpenWorkspace, Play, Subject
from pytest_llmfault._sweep.alike.footprints import Footprint, FootprintRecorder
from pytest_llmfault._sweep.alike.situations import Situation, SituationReader
from pytest_llmfault._sweep.stacks import ITERATION, OwnCode, Stacks
from pytest_llmfault._sweep.strikes import HEALTHY, Strike
from pytest_llmfault._sweep.tracing import Entry, Trace, Tracer

# To read a situation takes some milliseconds. A test's later requests get every run.
_MOST_SITUATIONS = 100


class TimedOut(Exception):
    """Stands for whatever stopped a rerun that took too much real time."""


@dataclass(frozen=True, kw_only=True)
class Rerun(Observation):
    """One run of a test."""

    # The calls into the application that got a reply, found by tracing and not by `llmfault.run`.
    traced_calls: tuple[Call[Any], ...] = ()
    raised: tuple[Raised, ...] = ()  # by the test, its subtests and its fixtures
    harness_errors: tuple[Raised, ...] = ()
    # The application's errors that point to a bug, even if the test's client caught them.
    bugs: tuple[Raised, ...] = ()
    application_raised: bool = False  # one of `raised` came out of the application
    application_is_async: bool = False
    last_entry: float = 0  # the order at which the test last called the application
    # These two are recorded only where they are needed to tell which runs are alike.
    situations: tuple[Situation | None, ...] = ()  # one for each request
    footprint: Footprint | None = None

    @property
    def passed(self) -> bool:
        return not self.raised and not self.harness_errors

    @property
    def traffic(self) -> Counter[Hashable]:
        """Counts the requests, and ignores their prompts, which may hold a time or a random id."""
        return Counter(
            (a.site, a.provider, a.model, a.api, a.fault and a.fault.kind)
            for a in self.record.attempts
        )

    def with_traced_calls(self) -> Record:
        """The history, with the traced calls if the test made none through `llmfault.run`."""
        record = self.record
        if record.calls:
            return record
        in_calls = {each.number: each for call in self.traced_calls for each in call.attempts}
        events = tuple(
            event if event.dependency == "tool" else in_calls.get(event.number, event)
            for event in record.events
        )
        return replace(record, events=events, calls=self.traced_calls)

    def release(self, readers: Collection[Reader]) -> None:
        super().release(readers)
        Record(calls=self.traced_calls).release(readers)
        for error in (*self.raised, *self.harness_errors, *self.bugs):
            error.release()


class RunningTest:
    """Follows one run of a test, from the moment when its harness exists."""

    def __init__(
        self, own: OwnCode, scenario: Scenario, *, is_compared: bool, has_other_cases: bool
    ) -> None:
        """`is_compared` asks for a healthy run's situations, or for a faulted run's footprint."""
        self.raised: list[BaseException] = []
        self.harness_errors: list[BaseException] = []
        self.tracer: Tracer | None = None
        self._scenario = scenario
        self._stacks = Stacks(own)
        self._sources = Sources(str(own.root))
        self._provider: Provider | None = None
        self._reader: SituationReader | None = None
        self._recorder: FootprintRecorder | None = None
        if is_compared and (strike := Strike.of(scenario)):
            may_be_absorbed = strike.fault.times == 1
            past_retry = has_other_cases or not may_be_absorbed
            self._recorder = FootprintRecorder(own, follows_past_retry=past_retry)
        elif is_compared:
            self._reader = SituationReader(own)
        self._situations: list[Situation | None] = []

    def attach(self, provider: Provider) -> None:
        self._provider = provider
        tracer = self.tracer = Tracer(self._stacks.own, provider.journal)
        if self._scenario.seed:  # The harness has just seeded `random` as the test asks.
            random.seed(random.getrandbits(32) + self._scenario.seed)
        strike = Strike.of(self._scenario)
        if strike is None and (recorder := recorder_of(provider.journal)):
            recorder.record_lines()  # They show which functions a reply may be passed to.
        numbers = itertools.count(1)  # `on_request` is not called for services, so none is swept.

        def on_request(request: Request) -> None:
            self._stacks.note_request()
            tracer.note_request()
            if self._reader and len(self._situations) < _MOST_SITUATIONS:
                self._situations.append(self._reader.read(request))
            if self._recorder:
                self._recorder.note_request()
            # The fault is added just in time, so that it shadows none of the test's own scripts.
            if strike and next(numbers) == strike.request:
                provider.schedule.add_script([strike.fault], Target(), drawn=True)
                if self._recorder:
                    self._recorder.start()

        provider.on_request = on_request
        if self._reader:
            self._reader.start()

    def detach(self) -> None:
        """It comes after the test's teardown, in which the application may run too."""
        if self._reader:
            self._reader.stop()
        if self._recorder:
            self._recorder.stop()

    def observation(self) -> Rerun:
        # There is no provider if a wider fixture failed.
        record = self._provider.record() if self._provider else Record()
        harness_errors = [*self.harness_errors]
        if self._provider:
            harness_errors += self._provider.errors
        trace = self.tracer.trace if self.tracer else Trace()
        asking = _asking_entries(record, trace)
        traced = tuple(self._traced(number, *pair) for number, pair in enumerate(asking.items(), 1))
        raised = tuple(as_raised(error, self._sources) for error in self.raised)
        caught = (call.raised for call in (*record.calls, *traced))
        # Of an exception's descriptions the last is kept, since its traceback is the longest.
        found = map(bug_in, _ungrouped([*filter(None, caught), *raised]))
        bugs = {bug.identity: bug for bug in found if bug}
        return Rerun(
            scenario=self._scenario,
            played=self._scenario.actions,
            record=record,
            traced_calls=traced,
            raised=raised,
            harness_errors=tuple(as_raised(error, self._sources) for error in harness_errors),
            bugs=tuple(filter(self._is_the_applications, bugs.values())),
            application_raised=any(map(self._is_the_applications, _ungrouped(raised))),
            application_is_async=self._stacks.application_is_async,
            last_entry=trace.last_entry,
            situations=tuple(self._situations),
            footprint=self._recorder.footprint() if self._recorder else None,
        )

    def _is_the_applications(self, error: Raised) -> bool:
        return self._stacks.blames_application(error.original.get())

    def _traced(self, number: int, entry: Entry, attempts: list[Attempt]) -> Call[Any]:
        assert entry.snapshot
        texts = (each for each in entry.arguments if type(each) is str)
        return Call(
            number=number,
            name=entry.code.co_qualname,
            definition=Definition.of(entry.code),
            inputs=dict(enumerate(map(Snapshot, texts))),
            started=entry.started,
            ended=entry.ended,
            raised=None if entry.error is None else as_raised(entry.error, self._sources),
            attempts=[replace(attempt, call=number) for attempt in attempts],
            start_order=entry.start_order,
            end_order=int(entry.end_order),
            snapshot=entry.snapshot,
        )


class RerunnableTest(Subject):
    """The plugin implements this, since only it knows how pytest runs a test."""

    takes_prompts = can_overlap = can_cancel = False

    def __init__(self, own: OwnCode, models: Collection[str], family: Hashable | None) -> None:
        super().__init__()
        self.own = own
        self.models = models  # the models that the test asked in its ordinary run
        # Cases of a parametrized test share this if only their function's arguments differ.
        self.family = family
        # Tells whether to record what it takes to compare a run with those of other tests.
        self.is_compared: Callable[[Strike | None], bool] = lambda strike: False
        self.swept_requests: Collection[int] = ()  # by number: the requests to inject faults into
        self.delay: float = 0  # the simulated seconds that pass before each rerun

    @property
    def name(self) -> str:
        return self.own.name

    async def play(
        self, play: Play, conditions: Conditions, open_workspace: OpenWorkspace
    ) -> Rerun:
        strike = Strike.of(play.scenario)
        is_healthy = play.scenario.actions == HEALTHY.actions
        if not is_healthy and not (strike and strike.request in self.swept_requests):
            raise Inapplicable("A test is run once, with one fault at most, at a swept request.")
        running = RunningTest(
            self.own,
            play.scenario,
            is_compared=self.is_compared(strike),
            has_other_cases=bool(self.family),
        )
        self.run(running, open_workspace)
        return running.observation()

    @abstractmethod
    def run(self, running: RunningTest, open_workspace: OpenWorkspace) -> None:
        """Runs the test with fresh fixtures."""

    @abstractmethod
    def rebuild_more(self) -> bool:
        """Rebuilds the next wider fixtures too from now on. Returns False if there are none."""


def _asking_entries(record: Record, trace: Trace) -> dict[Entry, list[Attempt]]:
    """The calls that got a reply and have ended. One step of an iterator is no whole result."""
    found = defaultdict(list)
    for attempt in record.attempts:
        entry = trace.reader_of(attempt)
        if entry and entry.snapshot and entry.code.co_name not in ITERATION:
            found[entry].append(attempt)
    return dict(sorted(found.items(), key=lambda pair: pair[0].start_order))


def _ungrouped(errors: Iterable[Raised]) -> Iterator[Raised]:
    for error in errors:
        if error.members:
            yield from _ungrouped(error.members)
        else:
            yield error
