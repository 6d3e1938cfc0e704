"""Decides which of one test's planned runs must be made."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from pytest_llmfault import _wire
from pytest_llmfault._explorer.trials import Trial
from pytest_llmfault._sweep.alike.precedents import Precedents, Shown, StandIns, SweptRequest
from pytest_llmfault._sweep.reruns import Rerun, RerunnableTest
from pytest_llmfault._sweep.strikes import Strike
from pytest_llmfault._sweep.verdicts import RerunJudge, rate


class Skipper:
    def __init__(
        self, precedents: Precedents | None, test: RerunnableTest, control: Rerun, judge: RerunJudge
    ) -> None:
        """With no `precedents`, it skips nothing."""
        self._precedents, self._test, self._control = precedents, test, control
        self._requests: dict[int, SweptRequest] = {}  # those that can be compared, by number
        self._stand_ins: dict[int, StandIns] = {}
        self._same_if_lasting: dict[Strike, Shown] = {}
        # A test that meets faults of its own is like no other.
        if any(each.fault for each in control.record.attempts):
            return
        for number, situation in enumerate(control.situations, 1):
            if precedents and situation and number in test.swept_requests:
                request = SweptRequest(test, control, number, situation, judge.excused)
                self._requests[number] = request
                self._stand_ins[number] = precedents.of(request)

    def stand_ins_for_all(self, strikes: Sequence[Strike]) -> dict[Strike, Shown] | None:
        """None unless the test needs no faulted run at all."""
        found = {}
        for strike in strikes:
            if not (shown := self.stand_in(strike)):
                return None
            found[strike] = shown
        return found

    def in_best_order(self, strikes: Sequence[Strike]) -> Iterator[Strike]:
        """Of each request's strikes, those that may stand for others come first."""
        for number, of_request in groupby(strikes, lambda strike: strike.request):
            if not (self._precedents and (request := self._requests.get(number))):
                yield from of_request
                continue
            # The test's own earlier requests are among the precedents by now.
            stand_ins = self._stand_ins[number] = self._precedents.of(request)
            yield from sorted(
                of_request,
                key=lambda each: (each.fault.times is None, stand_ins.probe_order(each.fault)),
            )
            self._precedents.add(request)

    def stand_in(self, strike: Strike) -> Shown | None:
        """What the run would show, if that is known."""
        if strike in self._same_if_lasting:
            return self._same_if_lasting[strike]
        stand_ins = self._stand_ins.get(strike.request)
        return stand_ins.find(strike.fault) if stand_ins else None

    def needs_footprint(self, strike: Strike | None) -> bool:
        """A damaged reply is slow to follow, and only another case of the test can gain by it."""
        if strike is None or strike.request not in self._requests:
            return False
        request = self._control.record.attempts[strike.request - 1].request
        return bool(self._test.family) or not _wire.needs_reply(request, strike.fault)

    def note(self, strike: Strike, trial: Trial) -> None:
        """Takes in a run that was made."""
        rerun = trial.observation
        assert isinstance(rerun, Rerun)
        rating, _ = rate(rerun, trial.verdict)
        if self._precedents is None or rating == "not judged":
            return
        shown = Shown(test=self._test.name, rating=rating, trial=trial if trial.bugs else None)
        strikes = [strike]
        # If no request follows the faulted one, a fault that lasts would play out the same.
        if strike.fault.times and len(rerun.record.attempts) == strike.request:
            self._same_if_lasting[strike.lasting] = shown
            strikes.append(strike.lasting)
        if request := self._requests.get(strike.request):
            request.note([each.fault for each in strikes], rerun, shown)

    def compare_no_more(self) -> None:
        """From now on the test's runs stand for no other test's, and no other's for them."""
        if self._precedents:
            for request in self._requests.values():
                self._precedents.remove(request)
        self._requests, self._stand_ins, self._same_if_lasting = {}, {}, {}
