"""Traces each call's result to the attempts whose replies it holds."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import filterfalse
from typing import Any

from pytest_llmfault._analysis.attempts import (
    conversation_of,
    is_embedding,
    last_prompt_of,
    text_of,
)
from pytest_llmfault._analysis.results import Result, has_failed, read_result, text_arguments
from pytest_llmfault._model.events import Attempt, Call, Record
from pytest_llmfault._model.markers import find_markers, has_marker, vector_marker, vector_noise
from pytest_llmfault._model.values import VECTOR_HEAD, Vector


def squeeze(text: str) -> str:
    """Text without the differences that tidying it up would make."""
    return "".join(text.split()).casefold()


@lru_cache(maxsize=4096)  # a conversation sends the same turns again and again
def words(text: str) -> str:
    """A prompt without the differences that a cache may overlook."""
    return " ".join(re.findall(r"\w+", text.casefold()))


def _question(attempt: Attempt) -> str:
    return words(last_prompt_of(attempt))


def trace_of(source: Attempt) -> str:
    """What a text holds if it quotes the reply that `source` got. Empty if that had no text."""
    return source.stamp if has_marker(text_of(source)) else text_of(source).strip()


def quotes(attempt: Attempt, source: Attempt) -> bool:
    """Whether the request of `attempt` holds the reply that `source` got."""
    trace = trace_of(source)
    return bool(trace) and any(trace in turn.content for turn in attempt.request.messages)


@dataclass(frozen=True)
class TracedResult:
    """A call's result and its sources. A result may hold a reply that cannot be traced."""

    call: Call[Any]
    result: Result
    fresh: tuple[Attempt, ...]  # the call's own attempts
    reused: tuple[Attempt, ...]  # the attempts of other calls

    @property
    def failed(self) -> bool:
        return has_failed(self.call)

    @cached_property
    def arguments(self) -> tuple[str, ...]:
        """The text among the call's arguments."""
        return text_arguments(self.call)

    @cached_property
    def prompt(self) -> tuple[str, ...]:
        return tuple(words(argument) for argument in self.arguments)

    @cached_property
    def text_paths(self) -> frozenset[str]:
        """Where the result holds a reply."""
        replies = [squeeze(text_of(source)) for source in (*self.fresh, *self.reused)]
        whole = {*replies, *(squeeze(text_of(attempt)) for attempt in self.call.attempts)} - {""}
        shortest = min(map(len, whole), default=0)
        # No squeezed text holds a space, so none is found across two of these.
        synthetic = " ".join(filter(has_marker, replies))
        others = " ".join(filterfalse(has_marker, replies))

        def is_reply(text: str) -> bool:
            # Any field may happen to hold a word of a synthetic reply, so only a JSON value counts.
            if has_marker(text) or f'"{text}"' in synthetic or text in others:
                return True
            return len(text) >= shortest and any(reply in text for reply in whole)

        paths = set()
        for path, value in dict.fromkeys(self.call.snapshot.leaves):
            text = squeeze(value) if isinstance(value, str) and path not in paths else ""
            if (text and is_reply(text)) or isinstance(value, Vector):
                paths.add(path)
        return frozenset(paths)


class Provenance:
    def __init__(self, record: Record, answer: Callable[[Any], object] | None) -> None:
        self._by_stamp: dict[str, Attempt] = {}
        by_text: dict[str, list[Attempt]] = defaultdict(list)
        for attempt in record.attempts:
            if attempt.reply is None:
                continue
            self._by_stamp[attempt.stamp] = attempt
            if attempt.source != "synthetic" or attempt.outcome != "ok":
                by_text[squeeze(attempt.reply.text)].append(attempt)
        # Without markers, text names its source only if no other conversation was given it.
        self._by_text = {
            text: attempts[0]
            for text, attempts in by_text.items()
            if text and len({conversation_of(attempt) for attempt in attempts}) == 1
        }
        self._replied = frozenset(filter(None, by_text))
        self.by_call = {
            call.number: self._trace(call, read_result(call, answer, record))
            for call in record.calls
        }

    def __iter__(self) -> Iterator[TracedResult]:
        return iter(self.by_call.values())

    def was_replied(self, text: str) -> bool:
        """Whether some reply without markers had this text."""
        return squeeze(text) in self._replied

    def is_embedding(self, value: object) -> bool:
        """Whether this is a vector that some reply held."""
        return isinstance(value, Vector) and vector_marker(value) in self._by_vector

    def _trace(self, call: Call[Any], result: Result) -> TracedResult:
        stamps = dict.fromkeys(marker.stamp for marker in find_markers(result.text))
        sources = [self._by_stamp[stamp] for stamp in stamps if stamp in self._by_stamp]
        if not sources:
            texts = dict.fromkeys(map(squeeze, (result.text, *result.pieces)))
            own = {squeeze(text_of(attempt)): attempt for attempt in call.attempts}
            whole = squeeze(result.text)
            # The whole text wins over its pieces: a stream's first chunk may equal a cut-off reply.
            if whole in own or whole in self._by_text:
                texts = {whole: None}
            found = (own.get(text) or self._by_text.get(text) for text in texts if text)
            sources = [source for source in found if source]
        sources = sources or self._embedded(call)
        sources = [source for source in sources if source.start_order < call.end_order]
        return TracedResult(
            call,
            result,
            fresh=tuple(source for source in sources if source.call == call.number),
            reused=tuple(source for source in sources if source.call != call.number),
        )

    def _embedded(self, call: Call[Any]) -> list[Attempt]:
        """The sources of the vectors in a result, if they are all that the call asked for."""
        vectors = [leaf.value for leaf in call.snapshot.leaves if isinstance(leaf.value, Vector)]
        if not vectors or not all(map(is_embedding, call.attempts)):
            return []
        sources = {}
        for vector in vectors:
            if got_it := self._by_vector.get(vector_marker(vector)):
                source = next((a for a in got_it if a.call == call.number), got_it[0])
                sources[source.number] = source
        return list(sources.values())

    @cached_property
    def _by_vector(self) -> dict[tuple[bool, ...], list[Attempt]]:
        found = defaultdict(list)
        for attempt in self._by_stamp.values():
            if is_embedding(attempt) and attempt.reply and attempt.reply.opaque:
                for turn in attempt.request.messages:
                    found[vector_marker(vector_noise(turn.content, VECTOR_HEAD))].append(attempt)
        return found

    @cached_property
    def is_traceable(self) -> bool:
        """Whether the application is seen to hand replies on in a form that we can trace."""
        return any(traced.fresh for traced in self)

    @cached_property
    def _first_asked(self) -> dict[tuple[str, ...], int]:
        return {traced.prompt: traced.call.number for traced in reversed(self.by_call.values())}

    def is_new(self, call: Call[Any]) -> bool:
        """Whether no cache can have answered `call`."""
        traced = self.by_call[call.number]
        if traced.reused:
            return False
        if traced.prompt:
            return self._first_asked[traced.prompt] == call.number
        return traced.failed or self.is_traceable

    def answer_to_another_prompt(self, traced: TracedResult) -> Attempt | None:
        """The source of a result that only holds replies to what other calls asked."""
        if traced.failed or traced.fresh or not traced.reused:
            return None
        if all(self._asked_otherwise(traced, source) for source in traced.reused):
            return traced.reused[0]
        return None

    def answer_to_a_neighbour(self, traced: TracedResult) -> Attempt | None:
        """The source of a result whose request held an overlapping call's prompt, not its own."""
        call, own = traced.call, set(filter(None, traced.prompt))
        if traced.failed or not traced.fresh or not own:
            return None
        turns = (turn for source in traced.fresh for turn in reversed(source.request.messages))
        if any(part in words(turn.content) for turn in turns for part in own):
            return None
        question = f" {_question(traced.fresh[-1])} "
        theirs = (
            part
            for other in self
            if other.call.start_order < call.end_order and call.start_order < other.call.end_order
            for part in other.prompt
        )
        return traced.fresh[-1] if any(p and f" {p} " in question for p in theirs) else None

    def _asked_otherwise(self, traced: TracedResult, source: Attempt) -> bool:
        attempts = traced.call.attempts
        if any(quotes(attempt, source) for attempt in attempts):
            return False  # the result is a transcript of the conversation so far
        origin = self.by_call.get(source.call) if source.call else None
        if origin is None:
            asked = [source]
        elif traced.prompt and traced.prompt == origin.prompt:
            return False
        else:
            asked = [source, *origin.call.attempts[:1]]
        if attempts:
            return {_question(attempt) for attempt in asked}.isdisjoint(map(_question, attempts))
        if origin is None or not traced.prompt or origin.call.name != traced.call.name:
            return False
        # Of the arguments, only those that went to the model are the prompt.
        sent = f" {' '.join(map(_question, asked))} "
        return any(f" {part} " in sent and part not in traced.prompt for part in origin.prompt)
