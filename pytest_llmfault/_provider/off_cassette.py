"""Tells a request that an injected fault led off the recording from an ordinary miss."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from pytest_llmfault._model.markers import find_markers
from pytest_llmfault._model.messages import Request


class _Interruption(NamedTuple):
    call: int | None
    model: tuple[str, str]
    was_off_cassette: bool


def identity(request: Request) -> Hashable:
    return request.host, request.api, request.model, request.stream, request.messages


class OffCassette:
    def __init__(self) -> None:
        # The requests that got a fault, and have not had their recorded reply since.
        self._interrupted: dict[Hashable, _Interruption] = {}
        # These counts avoid a search of `_interrupted`, which is large during an outage under load.
        self._by_call: Counter[int | None] = Counter()
        self._recorded_by_model: Counter[tuple[str, str]] = Counter()
        self._tool_was_faulted = False

    def interrupt(self, request: Request, call: int | None) -> None:
        key = identity(request)
        if key not in self._interrupted:
            model = request.provider, request.model
            self._interrupted[key] = _Interruption(call, model, self.explains(request, call))
            self._tally(self._interrupted[key], 1)

    def interrupt_tool(self) -> None:
        self._tool_was_faulted = True

    def resume(self, request: Request) -> None:
        if self._interrupted and (ended := self._interrupted.pop(identity(request), None)):
            self._tally(ended, -1)

    def _tally(self, interruption: _Interruption, change: int) -> None:
        self._by_call[interruption.call] += change
        if not interruption.was_off_cassette:
            self._recorded_by_model[interruption.model] += change

    def explains(self, request: Request, call: int | None) -> bool:
        """Whether the application may have sent this only because of an injected fault."""
        if own := self._interrupted.get(identity(request)):
            return own.was_off_cassette
        if self._tool_was_faulted:
            return True
        if not self._interrupted:
            return False
        if self._by_call[call]:
            return True
        # A later call may leave the recording too: because its conversation holds an earlier reply,
        # or because an open breaker sends it to another model.
        model = request.provider, request.model
        return any(
            message.role == "assistant" or find_markers(message.content)
            for message in request.messages
        ) or any(other != model for other in +self._recorded_by_model)
