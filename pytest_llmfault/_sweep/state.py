"""Keeps what one fault left behind in the process from deciding the next rerun of a test."""

import linecache
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, replace

from pytest_llmfault._explorer.executor import Executor
from pytest_llmfault._explorer.leaks import LeakWatch
from pytest_llmfault._model.errors import StateLeak
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.observations import Observation
from pytest_llmfault._reports.baseline import code_of
from pytest_llmfault._reports.known import portable
from pytest_llmfault._subjects.program import finish
from pytest_llmfault._subjects.subject import Play
from pytest_llmfault._sweep.reruns import Rerun, RerunnableTest
from pytest_llmfault._sweep.strikes import HEALTHY, Strike
from pytest_llmfault._sweep.verdicts import summary_of

_COOL_DOWN = 3600
# A half-open breaker may need several successes before it closes.
_SUCCESSES = 3


@dataclass
class Unsweepable(Exception):
    reason: str
    line: str = ""


class RerunWatch(LeakWatch):
    """Lets faulted runs follow one another until there is a sign that one has left state behind.

    The sweep of the test then starts again `carefully`: that state is cleared before each run.
    """

    control: Rerun

    def __init__(self, executor: Executor, test: RerunnableTest, last_end: float) -> None:
        # State that the latest faulted run left behind may be stamped with the time of its end.
        self.last_end = last_end
        self.carefully = False
        self.hosts: set[str] = set()  # the hosts that the reruns really connected to
        self._executor, self._test = executor, test
        self._unchecked: list[Strike | None] = []  # the faulted runs since the last healthy one

    def find_control(self) -> Rerun:
        tried: list[Rerun] = []

        def is_as_usual(rerun: Rerun) -> bool:
            tried.append(rerun)
            models = {attempt.model for attempt in rerun.record.attempts}
            return rerun.passed and models == set(self._test.models)

        self._recover(is_as_usual)
        if not (tried[-1].passed and tried[-1].record.attempts):
            raise self._why_unsound(tried[0])
        self.control = tried[-1]
        self.hosts.update(self.control.record.reached_hosts)
        return self.control

    def second_healthy_rerun(self) -> Rerun:
        """A rerun that does as the control did, with another seed if the test does not mind that.

        It starts no later than the first, or a cache that outlives the test might expire unseen.
        """
        second = self._healthy_rerun(seed=1)
        if not self._is_healthy(second):
            second = self._healthy_rerun()
        while not self._is_healthy(second):
            if not self._test.rebuild_more():
                raise Unsweepable(
                    "two reruns without a fault differ. Does state outlive its fixtures?"
                )
            second = self._healthy_rerun()
        return second

    async def before_scenario(self) -> None:
        if self.carefully:
            self.require_clean()

    def after_scenario(self, observation: Observation) -> None:
        record, strike = observation.record, Strike.of(observation.scenario)
        self.last_end = record.now
        self.hosts.update(record.reached_hosts)
        if strike and self._unchecked:
            sent, usual = record.attempts, self.control.record.attempts
            if _route(sent[: strike.request]) != _route(usual[: strike.request]):
                raise self._leak()
        self._unchecked.append(strike)

    async def check(self) -> None:
        """A new finding needs no check here, since the sweep replays it after a healthy rerun."""

    def require_clean(self) -> None:
        """Raises `StateLeak` unless the test, with no fault, does as it first did."""
        if not self._unchecked:
            return
        is_clean = self.clear() if self.carefully else self._is_healthy(self._healthy_rerun())
        if not is_clean:
            raise self._leak()
        self._unchecked = []

    def clear(self) -> bool:
        """Tries to clear what the faulted runs left behind. Returns whether that worked."""
        if is_clean := self._recover(self._is_healthy):
            self._unchecked = []
        return is_clean

    def _leak(self) -> StateLeak:
        return StateLeak(
            f"{self._unchecked[-1]} left state behind that changes the test's healthy run. "
            "Build that state in a fixture."
        )

    def _healthy_rerun(self, seed: int = 0) -> Rerun:
        rerun = finish(self._executor.observe(Play(replace(HEALTHY, seed=seed))))
        assert isinstance(rerun, Rerun)
        return rerun

    def _is_healthy(self, rerun: Rerun) -> bool:
        return rerun.passed and rerun.traffic == self.control.traffic

    def _recover(self, is_healthy: Callable[[Rerun], bool]) -> bool:
        """Lets time pass, and then rebuilds more, until a rerun without a fault is healthy."""
        test = self._test
        if is_healthy(self._healthy_rerun()):
            return True
        test.delay = later = self.last_end + _COOL_DOWN
        for _ in range(_SUCCESSES):
            self._healthy_rerun()
        # Each rerun's clock starts at zero. So a cool-down that no success ends needs the delay
        # in every later rerun too.
        for delay in (0, later):
            test.delay = delay
            if is_healthy(self._healthy_rerun()):
                return True
        test.delay = 0
        while test.rebuild_more():
            if is_healthy(self._healthy_rerun()):
                return True
        return False

    def _why_unsound(self, rerun: Rerun) -> Unsweepable:
        errors = [*rerun.harness_errors, *rerun.raised]
        if not errors:
            return Unsweepable(
                "it sends no request when rerun. Is the reply cached at module level?"
            )
        reason = f"it fails when rerun offline without a fault: {summary_of(errors[0])}"
        sent = (attempt.site for attempt in reversed(rerun.record.attempts))
        if site := next(filter(None, (*(error.site for error in errors), *sent)), None):
            code = code_of(linecache.getline(site.file, site.line))
            file = portable(site, self._test.own.root).file
            return Unsweepable(reason, f"{file}:{site.line}: {code}")
        return Unsweepable(reason)


def _route(attempts: Collection[Attempt]) -> list[Hashable]:
    return [(attempt.site, attempt.provider, attempt.model) for attempt in attempts]
