"""Which of a call's text arguments are its prompt, and which name its session.

An explorer passes nothing but the prompt. Of several arguments, the prompt is those that reach a
request as the user's turn.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from pytest_llmfault._analysis.attempts import last_prompt_of
from pytest_llmfault._analysis.provenance import words
from pytest_llmfault._analysis.results import text_arguments
from pytest_llmfault._model.events import Call


class CallInputs(NamedTuple):
    prompt: str  # as it was given
    prompt_words: str  # as a request holds it, with any words of a template between its parts
    session: tuple[str, ...]


def split_inputs(calls: Sequence[Call[Any]], healthy: Sequence[Call[Any]]) -> dict[int, CallInputs]:
    """The inputs of each of `calls`, by its number. The `healthy` calls are further evidence."""
    every = [(call, text_arguments(call)) for call in (*healthy, *calls)]
    values: dict[Hashable, set[str]] = defaultdict(set)
    for call, texts in every:
        for index, text in enumerate(texts):
            values[call.name, len(texts), index].add(text)

    # A call that sent nothing, as when a cache answered it, is read like others of its function.
    usual: dict[Hashable, list[int]] = {}
    sent: dict[Hashable, tuple[list[int], str]] = {}
    for call, texts in every:
        if len(texts) > 1 and (reached := _reaching_a_turn(texts, call)):
            # A user's name or a document may share the turn. It recurs where the prompt is new.
            variety = {index: len(values[call.name, len(texts), index]) for index in reached}
            indexes = [index for index in reached if variety[index] == max(variety.values())]
            usual[call.name, len(texts)] = indexes
            sent[call.name, texts] = indexes, _span([texts[index] for index in indexes], call)

    inputs = {}
    for call, texts in every[len(healthy) :]:
        indexes = [0] if len(texts) == 1 else usual.get((call.name, len(texts)), [])
        indexes, span = sent.get((call.name, texts), (indexes, ""))
        prompt = " ".join(texts[index] for index in indexes)
        session = sorted(text for index, text in enumerate(texts) if index not in indexes)
        inputs[call.number] = CallInputs(prompt, span or words(prompt), tuple(session))
    return inputs


def _turns(call: Call[Any]) -> list[str]:
    return list(dict.fromkeys(_padded(last_prompt_of(attempt)) for attempt in call.attempts))


def _padded(text: str) -> str:
    """The words between spaces, so that only whole words match."""
    return f" {words(text)} "


def _reaching_a_turn(texts: Sequence[str], call: Call[Any]) -> list[int]:
    turns = _turns(call)
    return [
        index
        for index, text in enumerate(texts)
        if words(text) and any(_padded(text) in turn for turn in turns)
    ]


def _span(parts: Sequence[str], call: Call[Any]) -> str:
    """The words from the first part to the last, in the earliest turn that holds most of them."""
    padded = [_padded(part) for part in parts]
    turn = max(_turns(call), key=lambda turn: sum(part in turn for part in padded))
    starts = {part: turn.index(part) for part in padded if part in turn}
    end = max(start + len(part) for part, start in starts.items())
    return turn[min(starts.values()) : end].strip()
