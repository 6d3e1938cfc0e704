"""Notices state that outlives `make_app()`, which would make every finding doubtful."""

from collections.abc import Iterator, Sequence
from typing import Any

from pytest_llmfault import faults
from pytest_llmfault._explorer.budget import MOST_REQUESTS_OF_A_SCENARIO, SearchBudget
from pytest_llmfault._explorer.executor import Executor, Process
from pytest_llmfault._model.errors import HarnessError, StateLeak
from pytest_llmfault._model.events import Attempt, Call
from pytest_llmfault._model.observations import Observation
from pytest_llmfault._model.profiles import AppProfile
from pytest_llmfault._model.scenarios import Ask, Heal, Inject, Outage, Scenario
from pytest_llmfault._provider.outside import reaches_no_host
from pytest_llmfault._simulation.forking.children import ChildLost
from pytest_llmfault._simulation.forking.messages import raised_by
from pytest_llmfault._subjects.subject import Play
from pytest_llmfault._workspace import is_overlaid

__tracebackhide__ = True

# An application that picks its provider by chance will act as it first did within so many runs.
_TRIES = 50
_TRIES_BEFORE_ISOLATING = 10  # A mistake then costs only time.
FAILED_CALLS = 10
_SCENARIOS_BETWEEN_CHECKS = 40
_SCENARIOS_BETWEEN_OUTAGES = 120
_ENDING, _WELL = (0, "ending"), "ended well"
_INSIDE = (
    "Something outlives make_app(): a breaker, cache, counter or conversation at module or class "
    "level, or an object that it returns every time. Pass isolate=True, or build that inside "
    "make_app(), or reset it there, as with breaker.close() or cache.clear()."
)
_OUTSIDE = (
    "Each scenario has its own process and starts from the same files, so the state is in a "
    "server, or in a file that a subprocess or native code writes. Have make_app() give each "
    "scenario its own folder or prefix, or clear the store."
)


def may_come_from_leaked_state(error: BaseException) -> bool:
    """Whether scenarios that share a process may be to blame. An error in our own code never is.

    Beside a leak that was seen, a factory may fail when it is called again, or the process be lost.
    """
    return isinstance(error, HarnessError | ChildLost) or raised_by(error).site is not None


def _may_leak(executor: Executor) -> bool:
    """False if it cannot, or if the outages that would show it cannot be waited for."""
    subject, confinement = executor.subject, executor.project.confinement
    if subject.keeps_real_time:
        return False
    reaches_nothing = reaches_no_host(confinement) and is_overlaid()
    return not (subject.calls_are_processes and executor.is_isolated and reaches_nothing)


class LeakWatch:
    """Raises `StateLeak` if a scenario has changed what later ones do. This one never looks."""

    async def check(self) -> None:
        """The explorer calls this before it trusts a new finding."""

    async def before_scenario(self) -> None:
        """The explorer is about to play a scenario."""

    def after_scenario(self, observation: Observation) -> None:
        """The explorer has played one."""


class Canaries(LeakWatch):
    """Replays the very first scenario, whose application was surely fresh, and compares.

    State that may soon pass, such as an open breaker, changes a healthy call. So the short canary,
    which is one such call, is replayed often. The long one has an outage, which costs far more. It
    is replayed now and then, and by `check_before_report`.
    """

    def __init__(self, executor: Executor, prompts: Sequence[str]) -> None:
        self._executor = executor
        self._is_needed = _may_leak(executor)
        first, last = Ask(prompts[0]), Ask(prompts[-1])
        down = Inject((faults.unavailable(times=40),))
        # The short canary takes no time, so an open breaker stays open while it is replayed.
        self._short = Scenario((first,))
        self._long = Scenario((first, down, last, Heal(), last))
        self._fresh: dict[tuple[int, str], str] = {}
        self._replies: set[str] = set()
        self.first_call: Call[Any] | None = None  # of the application, with no fault
        self._replays_long = True
        # How many scenarios a process had played when it last passed a canary.
        self._passed_at: dict[tuple[Process, Scenario], int] = {}
        self._unchecked = 0  # the explorer's scenarios since the last check

    async def start(self) -> None:
        if not self._is_needed:
            await self._executor.observe(Play(self._short, recording="nothing"))
            return
        observation = await self._executor.observe(Play(self._long, recording="nothing"))
        self._replies = {
            a.reply.text for a in observation.record.attempts if a.reply and a.reply.text
        }
        self.first_call = observation.record.calls[0] if observation.record.calls else None
        self._fresh = dict(self._traits(observation))
        if len(observation.record.all_attempts) > MOST_REQUESTS_OF_A_SCENARIO:
            self._replays_long = self._executor.conditions.exhaustive  # No search could afford it.
        if self._fresh[_ENDING] != _WELL:  # The outage may be why, and the short canary has none.
            del self._fresh[_ENDING]
        try:
            await self._check_fully()
        except HarnessError:
            # The application may make a table or a file on first use, and rely on it afterwards.
            if not self._executor.redo_first_changes():
                raise
            await self._check_fully()

    async def provoke(self, profile: AppProfile) -> None:
        """Fails enough calls to open a breaker, and looks whether it is still open."""
        if not self._is_needed:
            return
        new_calls = [*map(Ask, (profile.prompts * FAILED_CALLS)[-FAILED_CALLS:])]
        first, *others = profile.endpoints
        for target in (first.target, None) if others else (None,):
            outage = Scenario((Outage(faults.unavailable(), target), *new_calls))
            await self._executor.observe(Play(outage, recording="nothing"))
            await self._check_fully()

    async def before_scenario(self) -> None:
        """Some state leaks only after a rare fault, and should not wait for the end to show."""
        self._unchecked += 1
        if self._unchecked >= _SCENARIOS_BETWEEN_CHECKS * len(self._executor.processes()):
            await self.check()

    async def check(self) -> None:
        # State outside the process does not pass with simulated time, so it will show in the end.
        if not self._executor.is_isolated:
            await self._check(long_after=_SCENARIOS_BETWEEN_OUTAGES)

    async def check_before_report(self, budget: SearchBudget) -> None:
        """An interrupted scenario may leave any state behind, so nothing is checked after one."""
        if not budget.is_interrupted:
            with budget.until_stopped("the check for leaked state"):
                await self._check_fully()

    async def _check_fully(self) -> None:
        await self._check(long_after=1)

    async def _check(self, long_after: int) -> None:
        self._unchecked = 0
        if not self._is_needed:
            return
        for process in self._executor.processes():
            due = [
                canary
                for canary, interval in ((self._short, 1), (self._long, long_after))
                if process.played >= self._passed_at.get((process, canary), 0) + interval
                if canary is self._short or self._replays_long
            ]
            for canary in due:
                await self._replay(canary, process)
            self._passed_at |= {(process, canary): process.played for canary in due}

    async def _replay(self, canary: Scenario, process: Process) -> None:
        changed: dict[tuple[int, str], str] | None = None
        for _ in range(_TRIES_BEFORE_ISOLATING if self._executor.can_isolate else _TRIES):
            traits = self._traits(await process.observe(Play(canary, recording="nothing")))
            changed = {
                key: value
                for key, value in traits
                if value != self._fresh.get(key, value) and (changed is None or key in changed)
            }
            if not changed:
                return
        assert changed
        raise self._leak(*next(iter(changed.items())))

    def _traits(self, observation: Observation) -> Iterator[tuple[tuple[int, str], str]]:
        record = observation.record
        ending = "broke an assertion" if record.failed_assertion else _WELL
        yield _ENDING, "got stuck" if record.halt else ending
        for call in record.calls:
            # What a call leaves to the background depends on how long the scenario goes on.
            attempts = [each for each in call.attempts if each.start_order < call.end_order]
            yield (call.number, "requests"), f"sent {len(attempts)} request(s)"
            yield (call.number, "result"), self._result(call, attempts)
            if attempts:
                first = attempts[0]
                yield (call.number, "model"), f"began with {first.provider}/{first.model}"
                yield (call.number, "size"), f"sent {len(first.request.messages)} message(s)"

    def _result(self, call: Call[Any], attempts: Sequence[Attempt]) -> str:
        if call.raised:
            return "raised"
        if any(attempt.outcome == "ok" for attempt in attempts):
            return "got a reply"
        shown = "".join(call.snapshot.strings)
        remembered = any(reply in shown for reply in self._replies)
        return "served a remembered reply" if remembered else "had no reply to serve"

    def _leak(self, key: tuple[int, str], now: str) -> StateLeak:
        what = {0: "a call", 2: "a call in an outage"}.get(key[0], "a call to a healthy provider")
        return StateLeak(
            "State leaks between scenarios, so no finding could be trusted.\n"
            f"  On the first application from make_app(), {what} {self._fresh[key]}.\n"
            f"  On a later one, the same call {now}.\n"
            f"  {_OUTSIDE if self._executor.is_isolated else _INSIDE}"
        )
