"""Sends requests with no fault, and notes what each does."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.results import has_failed
from pytest_llmfault._explorer.executor import Executor, Job
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.events import Attempt, Call, Record
from pytest_llmfault._model.scenarios import Ask, Cancel, Scenario
from pytest_llmfault._model.stages import StageKey, stage_of
from pytest_llmfault._model.web import WebResponse
from pytest_llmfault._subjects.subject import Play
from pytest_llmfault._subjects.web.application import WebApplication, WebTarget
from pytest_llmfault._subjects.web.describing import Description

__tracebackhide__ = True

_PATIENCE = 300  # After so many simulated seconds the client leaves a stream that has no end.


@dataclass(frozen=True)
class TriedRequest:
    target: WebTarget
    record: Record  # of the whole scenario
    call: Call[Any] | None  # None if the request could not be played to its end.
    problem: str = ""  # why not

    @property
    def route(self) -> str:
        assert self.target.request
        return self.target.request.route

    @property
    def status(self) -> int | None:
        """None if it ended in an exception."""
        return self.call.snapshot.status if self.call else None

    @property
    def has_succeeded(self) -> bool:
        return (
            self.call is not None and 200 <= (self.status or 0) < 300 and not has_failed(self.call)
        )

    @property
    def response(self) -> str:
        """The body, or where it redirects to."""
        return (self.call.snapshot.read(_gist).text or "") if self.call and self.status else ""

    @property
    def _attempts(self) -> Sequence[Attempt]:
        return self.call.attempts if self.call else ()

    @cached_property
    def stages(self) -> frozenset[tuple[StageKey, str, bool]]:
        """Each with the API that it asks, and whether it streams."""
        return frozenset((stage_of(each), each.api, each.stream) for each in self._attempts)

    @cached_property
    def holds_a_reply(self) -> bool:
        provenance = self.record.derived(Analysis).provenance
        return self.call is not None and bool(provenance.by_call[self.call.number].fresh)

    def has_sent(self, text: str) -> bool:
        """Whether the text was in a request to a model."""
        turns = (turn for attempt in self._attempts for turn in attempt.request.messages)
        return any(text in turn.content.lower() for turn in turns)


def _gist(result: object) -> str:
    if not isinstance(result, WebResponse):
        return ""
    return result.headers.get("location") or result.content[:2000].decode(errors="replace")


class Trier:
    def __init__(self, executor: Executor, prompt: str) -> None:
        assert isinstance(executor.subject, WebApplication)
        self._executor, self._application, self._prompt = executor, executor.subject, prompt

    async def describe(self, target: WebTarget) -> Description:
        """`target` has no request. This raises what keeps the application from starting."""
        play = Play(Scenario((Ask(""),)), prepare=partial(self._application.aim, target))
        record = (await self._executor.observe(play)).record
        text = record.calls[0].snapshot.text if record.calls else None
        if text is None:
            raise HarnessError("The application never finished starting, or never answered.")
        return Description(*json.loads(text))

    async def each_alone(self, targets: Sequence[WebTarget]) -> list[TriedRequest]:
        """Each request gets a fresh application."""
        jobs = [self._job([target]) for target in targets]
        with self._reading():
            self._executor.expect(jobs)
            return [(await self._run(job, [t]))[0] for job, t in zip(jobs, targets, strict=True)]

    async def in_turn(self, targets: Sequence[WebTarget]) -> list[TriedRequest]:
        """One application gets all the requests, since it may be slow to start.

        The targets must have the same earlier requests.
        """
        tried: list[TriedRequest] = []
        with self._reading():
            while waiting := targets[len(tried) :]:
                tried += await self._run(self._job(waiting), waiting)
        return tried

    def _job(self, targets: Sequence[WebTarget]) -> Job:
        requests = [each.request for each in targets if each.request]
        scenario = Scenario((Cancel(_PATIENCE), Ask(self._prompt)) * len(targets))
        aim = partial(self._application.aim, targets[0], requests)
        return Job(Play(scenario, prepare=aim, recording="nothing" if targets[1:] else "lines"))

    async def _run(self, job: Job, targets: Sequence[WebTarget]) -> list[TriedRequest]:
        """The outcomes of one or more of the first targets. A request may end the scenario."""
        try:
            record = (await self._executor.run(job))[0].record
        except HarnessError as error:
            if len(targets) == 1:
                return [TriedRequest(targets[0], Record(), None, str(error))]
            half = targets[: len(targets) // 2]
            return await self._run(self._job(half), half)
        tried = [
            TriedRequest(t, record, call) for t, call in zip(targets, record.calls, strict=False)
        ]
        return tried or [TriedRequest(targets[0], record, None)]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        self._executor.readers.append(_gist)
        try:
            yield
        finally:
            self._executor.readers.remove(_gist)
