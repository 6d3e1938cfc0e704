"""What each request holds of the calls' prompts, and of the request that it replaces."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import cache, cached_property
from itertools import chain
from typing import Any, Literal, NamedTuple

from pytest_llmfault._analysis import Analysis, cached
from pytest_llmfault._analysis.attempts import (
    end_of,
    fault_met,
    is_embedding,
    last_prompt_of,
    system_prompt_of,
    text_of,
)
from pytest_llmfault._analysis.inputs import split_inputs
from pytest_llmfault._analysis.noise import Noise
from pytest_llmfault._analysis.provenance import words
from pytest_llmfault._model.events import Attempt, Call
from pytest_llmfault._model.markers import find_markers

Part = Literal["system", "history", "tools"]
# Replies with no markers are looked for by their text, so only the latest are.
_MOST_UNMARKED = 64
# A shorter reply, such as a label or the stump of a cut-off one, turns up in other text by chance.
_FEWEST_WORDS = 4


class _Source(NamedTuple):
    """The request that a reply answered."""

    known: set[str]  # the prompts that it knew of
    quoted: list[str]  # the stamps of the replies that it held, the latest first


def _known_through(stamps: list[str], sources: dict[str, _Source]) -> set[str]:
    """The prompts that these replies know of, of which the latest comes first.

    A reply knows all that the replies in its request knew. To join those too would take cubic time
    over a long conversation.
    """
    known: set[str] = set()
    covered: set[str] = set()
    for stamp in stamps:
        if stamp not in covered and stamp in sources:
            known.update(sources[stamp].known)
            covered.update(sources[stamp].quoted)
    return known


class Conversations:
    """A prompt is its own marker: we look for its words, which outlive a template or a tidy-up."""

    def __init__(self, analysis: Analysis) -> None:
        self._record = analysis.record
        self.noise = analysis.noise
        healthy = analysis.control.record.calls if analysis.control.is_exact else ()
        self._inputs = split_inputs(analysis.record.calls, healthy)
        self.prompts = {number: inputs.prompt_words for number, inputs in self._inputs.items()}
        self._known = set(filter(None, self.prompts.values()))
        self._lengths: dict[str, set[int]] = defaultdict(set)
        for prompt in self._known:
            self._lengths[prompt.partition(" ")[0]].add(prompt.count(" ") + 1)
        self._held: dict[str, list[str]] = {}

    def prompt_of(self, call: Call[Any]) -> str:
        """The call's prompt as it was given. `prompts` has its words."""
        return self._inputs[call.number].prompt

    def session_of(self, call: Call[Any]) -> Hashable:
        """The function, and its text arguments other than the prompt."""
        return call.name, *self._inputs[call.number].session

    def held_in(self, text: str) -> list[str]:
        """The prompts in a text, in order. One that is only part of a longer one does not count."""
        if text not in self._held:
            found, said, at = [], words(text).split(), 0
            while at < len(said):
                prompt = self._longest_prompt_at(said, at) if said[at] in self._lengths else ""
                if prompt:
                    found.append(prompt)
                at += prompt.count(" ") + 1
            self._held[text] = found
        return self._held[text]

    def _longest_prompt_at(self, said: list[str], at: int) -> str:
        lengths = sorted(self._lengths[said[at]], reverse=True)
        spans = (" ".join(said[at : at + length]) for length in lengths)
        return next((span for span in spans if span in self._known), "")

    def held_by(self, attempt: Attempt) -> set[str]:
        """The prompts that a request holds, or knows of through a reply such as a summary."""
        return self._knowledge[attempt.number]

    @cached_property
    def _knowledge(self) -> dict[int, set[str]]:
        knowledge: dict[int, set[str]] = {}
        by_stamp: dict[str, _Source] = {}
        by_text: dict[str, set[str]] = {}
        stamps_in = cache(lambda turn: [marker.stamp for marker in find_markers(turn)[::-1]])
        for attempt in self._record.attempts:
            turns = [turn.content for turn in reversed(attempt.request.messages)]
            quoted = list(dict.fromkeys(chain.from_iterable(map(stamps_in, turns))))
            known = knowledge[attempt.number] = _known_through(quoted, by_stamp)
            known.update(chain.from_iterable(map(self.held_in, turns)))
            if by_text:
                sent = "\0".join(turns)
                known.update(*(held for text, held in by_text.items() if text in sent))
            by_stamp[attempt.stamp] = _Source(known, quoted)
            text = "" if attempt.source == "synthetic" else text_of(attempt).strip()
            if len(words(text).split()) >= _FEWEST_WORDS:
                # A reply that several conversations got says nothing about any one of them.
                by_text[text] = known & by_text.pop(text, known)
                if len(by_text) > _MOST_UNMARKED:
                    del by_text[next(iter(by_text))]
        return knowledge

    def others_in(self, attempt: Attempt) -> set[str]:
        """The prompts of other calls that a request holds."""
        own = self.prompts.get(attempt.call or 0, "")
        return {prompt for prompt in self.held_by(attempt) if f" {prompt} " not in f" {own} "}

    def mixes_calls(self, attempt: Attempt) -> bool:
        """Whether a request holds another call's prompt beside its own call's.

        A request for another call's prompt alone may be that call's work, done late.
        """
        own = self.prompts.get(attempt.call or 0, "")
        return own in self.held_by(attempt) and bool(self.others_in(attempt))


@cached
def conversations(analysis: Analysis) -> Conversations:
    return Conversations(analysis)


def overlapping(calls: Iterable[Call[Any]]) -> set[int]:
    """The numbers of the calls that ran beside another."""
    found: set[int] = set()
    longest: Call[Any] | None = None
    for call in calls:
        if longest and call.start_order < longest.end_order:
            found |= {call.number, longest.number}
        if longest is None or call.end_order > longest.end_order:
            longest = call
    return found


@cached
def all_overlapping(analysis: Analysis) -> set[int]:
    return overlapping(analysis.record.calls)


@cached
def remembers(analysis: Analysis) -> bool | None:
    """Whether the control's calls, one after another, share a conversation. None if unknown."""
    healthy, seen = analysis.healthy, conversations(analysis.healthy)
    beside = all_overlapping(healthy)
    alone = [call for call in analysis.control.calls if call.number not in beside]
    if len({seen.prompts[call.number] for call in alone} - {""}) < 2:
        return None
    return any(seen.mixes_calls(attempt) for call in alone for attempt in call.attempts)


@cached
def replacements(analysis: Analysis) -> list[tuple[Attempt, Attempt]]:
    """Each failed request, with the different request that then asked the same question."""
    pairs = []
    openings = {sequence.first.number for sequence in analysis.sequences}
    for sequence in analysis.sequences:
        failed, later = sequence.last, analysis.next_in_call(sequence.last)
        if not later or later.number not in openings or not fault_met(failed):
            continue
        if is_embedding(failed) or later.start_order < end_of(failed).order:
            continue
        call = analysis.call_of(failed)
        question = words(analysis.noise.removed_from(last_prompt_of(failed)))
        stage = analysis.control.stage_of(failed, call)
        if call and stage and stage == analysis.control.stage_of(later, call):
            # Within a stage, the template around the prompt may change with the provider.
            prompt = conversations(analysis).prompts[call.number]
            question = prompt if prompt in question else question
        is_asked_again = question and question in _all_words(later, analysis.noise)
        if is_asked_again and analysis.may_replace(later, failed):
            pairs.append((failed, later))
    return pairs


def _all_words(attempt: Attempt, noise: Noise) -> str:
    return words(" ".join(noise.removed_from(turn.content) for turn in attempt.request.messages))


def dropped(failed: Attempt, later: Attempt, noise: Noise) -> Iterator[tuple[Part, str]]:
    """What `failed` held and `later` lacks, in any role and any API's form, with its name."""
    held, before = _all_words(later, noise), failed.request.messages

    def is_lost(text: str) -> bool:
        return words(noise.removed_from(text)) not in held

    if any(map(is_lost, system_prompt_of(failed))):
        yield "system", "the system prompt"
    stamps = {marker.stamp for marker in find_markers(held)}
    earlier_stamps = {marker.stamp for marker in find_markers(_all_words(failed, noise))}
    is_summarized = not stamps <= earlier_stamps
    last = max((at for at, turn in enumerate(before) if turn.role == "user"), default=0)
    lost = [
        turn.role
        for at, turn in enumerate(before)
        if turn.role != "system" and at != last and is_lost(turn.content)
    ]
    if lost and not is_summarized:
        yield "history", "a finished tool's result" if "tool" in lost else "earlier turns"
    if failed.request.tools.keys() - later.request.tools.keys():
        yield "tools", "the tools"
