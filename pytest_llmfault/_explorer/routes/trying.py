"""Sends single requests with no fault, each to a fresh application, and notes what they do."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.results import has_failed
from pytest_llmfault._explorer.executor import Executor, Job
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.events import Record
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
    record: Record  # It has no call if the request could not be played to its end.
    problem: str = ""  # why not

    @property
    def route(self) -> str:
        assert self.target.request
        return self.target.request.route

    @property
    def status(self) -> int | None:
        """None if it ended in an exception."""
        return self.record.calls[0].snapshot.status if self.record.calls else None

    @property
    def has_succeeded(self) -> bool:
        return 200 <= (self.status or 0) < 300 and not has_failed(self.record.calls[0])

    @property
    def response(self) -> str:
        """The body, or where it redirects to."""
        return self.record.calls[0].snapshot.read(_gist).text or ""

    @cached_property
    def stages(self) -> frozenset[tuple[StageKey, str, bool]]:
        """Each with the API that it asks, and whether it streams."""
        attempts = (attempt for call in self.record.calls for attempt in call.attempts)
        return frozenset((stage_of(each), each.api, each.stream) for each in attempts)

    @cached_property
    def holds_a_reply(self) -> bool:
        return any(traced.fresh for traced in Analysis(self.record).provenance)

    def has_sent(self, text: str) -> bool:
        """Whether the text was in a request to a model."""
        attempts = (attempt for call in self.record.calls for attempt in call.attempts)
        return any(text in turn.content.lower() for a in attempts for turn in a.request.messages)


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

    async def try_all(self, targets: Sequence[WebTarget]) -> list[TriedRequest]:
        executor, scenario = self._executor, Scenario((Cancel(_PATIENCE), Ask(self._prompt)))
        jobs = [
            Job(Play(scenario, prepare=partial(self._application.aim, each), recording="lines"))
            for each in targets
        ]
        executor.readers.append(_gist)
        executor.expect(jobs)
        tried = []
        try:
            for target, job in zip(targets, jobs, strict=True):
                try:
                    tried.append(TriedRequest(target, (await executor.run(job))[0].record))
                except HarnessError as error:
                    tried.append(TriedRequest(target, Record(), str(error)))
        finally:
            executor.readers.remove(_gist)
        return tried
