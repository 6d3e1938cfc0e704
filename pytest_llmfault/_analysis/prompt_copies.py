"""How many copies of each call's prompt a request holds."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import chain
from typing import Any

from pytest_llmfault._analysis import Analysis, cached
from pytest_llmfault._analysis.attempts import is_embedding
from pytest_llmfault._analysis.conversations import Conversations, conversations
from pytest_llmfault._analysis.provenance import words
from pytest_llmfault._model.events import Attempt, Call

# The words in which a request holds a prompt, and the line that introduces them.
_Phrasing = tuple[str, str]


def _wordings(attempt: Attempt, analysis: Analysis) -> Counter[_Phrasing]:
    """How often a request holds a prompt in each wording."""
    turns = [turn.content for turn in attempt.request.messages if turn.role == "user"]
    return Counter(chain.from_iterable(map(_reader_of_turns(analysis), turns)))


@cached
def _reader_of_turns(analysis: Analysis) -> Callable[[str], list[_Phrasing]]:
    """Reads each turn once, however many requests hold it."""
    seen = conversations(analysis)

    @cache
    def wordings_in(turn: str) -> list[_Phrasing]:
        held = seen.held_in(turn)
        if words(turn) == " ".join(held):
            return [(each, "") for each in held]
        return _quotes(turn.splitlines(), seen) or [(turn, "")]

    return wordings_in


def _copies(wordings: Mapping[_Phrasing, int], seen: Conversations) -> Counter[str]:
    """How often each prompt is held in the same words, if twice or more. A reminder has others."""
    copies: Counter[str] = Counter()
    for (text, _), times in wordings.items():
        if times > 1:
            for prompt in seen.held_in(text):
                copies[prompt] = max(copies[prompt], times)
    return copies


def copies_by_request(analysis: Analysis) -> Iterator[tuple[Attempt, Counter[str]]]:
    """Each request with the prompts that it repeats, less the application's own restatements."""
    seen = conversations(analysis)
    reminders: set[_Phrasing] = set()  # the application's own words, added to a request
    asked_again: Counter[_Phrasing] = Counter()  # the user's words, added in answer to a reply
    latest: dict[int, tuple[Attempt, Counter[_Phrasing]]] = {}
    for attempt in analysis.record.attempts:
        if attempt.call not in seen.prompts or attempt.sdk_retry or is_embedding(attempt):
            continue
        wordings = _wordings(attempt, analysis)
        before, had = latest.get(attempt.call, (attempt, Counter()))
        latest[attempt.call] = attempt, wordings
        if had and had <= wordings:
            for wording, times in (wordings - had).items():
                if seen.prompts[attempt.call] not in seen.held_in(wording[0]):
                    continue
                if wording not in had:
                    reminders.add(wording)
                elif _responds_to(before, attempt, seen):
                    asked_again[wording] += times
        users = {
            wording: times - asked_again[wording]
            for wording, times in wordings.items()
            if times > 1 and wording not in reminders
        }
        yield attempt, _copies(users, seen)


def _responds_to(earlier: Attempt, later: Attempt, seen: Conversations) -> bool:
    """Whether `earlier` got a reply in words, and `later` adds more than the question to it."""

    def other_lines(attempt: Attempt) -> int:
        lines = (line for turn in attempt.request.messages for line in turn.content.splitlines())
        return sum(bool(words(line)) and not seen.held_in(line) for line in lines)

    reply = earlier.reply
    return reply is not None and not reply.tool_calls and other_lines(later) > other_lines(earlier)


def _quotes(lines: list[str], seen: Conversations) -> list[_Phrasing]:
    """The lines that hold a prompt. One that holds nothing else comes with what introduces it."""
    found, before = [], ""
    for line in filter(str.strip, lines):
        if held := seen.held_in(line):
            found.append((line, before if words(line) == " ".join(held) else ""))
        else:
            before = seen.noise.removed_from(line)
    return found


def usual_copies(call: Call[Any], analysis: Analysis) -> int:
    """An application may repeat the prompt on purpose, as its first request then shows."""
    samples = analysis.control.samples(call)
    healthy = analysis.healthy if samples else analysis
    first = min(samples, key=lambda each: each.number, default=call)
    seen = conversations(healthy)
    attempts = first.attempts if samples else first.attempts[:1]
    prompt = seen.prompts[first.number]
    return max([1, *(_copies(_wordings(each, healthy), seen)[prompt] for each in attempts)])
