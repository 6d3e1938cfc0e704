"""Noise: the values that an application makes anew each time, such as a time or a request id.

It is learned by comparing runs of the same calls. A history may have a control, and the control a
control of its own. Each of these runs is compared with the next, up to its first fault. A place
at which two runs have no value in common holds noise.

Where nothing has been learned, a value that looks like a time or a UUID may be noise.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import cache, cached_property, lru_cache
from itertools import takewhile
from math import inf
from typing import Any, NamedTuple

from pytest_llmfault._analysis.attempts import is_trouble, system_prompt_of
from pytest_llmfault._analysis.results import text_arguments
from pytest_llmfault._model.events import Attempt, Call, Event, Record, ToolRun
from pytest_llmfault._model.markers import has_stamp
from pytest_llmfault._model.services import ServiceRequest
from pytest_llmfault._model.stamps import STAMP, has_ticked
from pytest_llmfault._wire.apis import APIS
from pytest_llmfault._wire.services import payload_of

# Only a token with a digit or with a capital inside it can be noise. A word that is picked by
# chance, such as a tone or a language, changes what is asked.
_TOKEN = re.compile(r"(?<![\w-])(?=[\w-]*?(?:\d|[a-z][A-Z]))[\w-]+(?:[.:][\w-]+)*", re.ASCII)
# A shorter token is a count or an option, such as a temperature.
_SHORTEST_TOKEN = 5
_LAST_WORD = re.compile(r"\w*\W*\Z")
_WORD = re.compile(r"\w+")
_DIGIT = re.compile(r"\d")
_LONGEST_PLACE = 60
# Long scenarios repeat themselves, and so do the rows of an upload.
_MOST_CALLS, _MOST_CHARACTERS = 8, 100_000


class _Text(NamedTuple):
    """One string or number of a request, of a tool's arguments or of a result."""

    path: str  # the names of the fields that lead to it
    text: str


class _Token(NamedTuple):
    # Its place has two names. One is exact: the text's path, or the word and the punctuation
    # before the token. The other is that word alone, which is the same in JSON, a URL and prose.
    places: tuple[str, str]
    value: str
    start: int


class Noise:
    """What is noise in one history. Every comparison that must overlook noise asks this."""

    def __init__(self, record: Record) -> None:
        self._runs = [record]
        while control := self._runs[-1].control:
            self._runs.append(control)
        # A conversation sends the same turns again and again.
        self._cleaned: dict[tuple[str, str], str] = {}
        self._ids: dict[_Text, list[str]] = {}

    def removed_from(self, text: str, path: str = "") -> str:
        """The text without whatever may be noise. `path` names the field that holds the text."""
        if (path, text) not in self._cleaned:
            self._cleaned[path, text] = STAMP.sub("", self.learned_removed_from(text, path))
        return self._cleaned[path, text]

    def learned_removed_from(self, text: str, path: str = "") -> str:
        """The text without the noise that has been learned, and with any other time or UUID."""
        for token in reversed(self._learned_in(_Text(path, text))):
            text = text[: token.start] + text[token.start + len(token.value) :]
        return text

    def is_only_difference(self, earlier: Event, later: Event) -> bool:
        """Whether two requests, or the arguments of two tool runs, differ in nothing but noise."""
        if self._without_noise(_all_texts(earlier)) != self._without_noise(_all_texts(later)):
            return False
        return not self.names_another_record(earlier, later)

    def has_other_ids(self, earlier: Event, later: Event) -> bool:
        """Whether two like events differ in more than the time at which each began.

        They may then be about two records, or be two tries that each have an id of their own.
        """
        return bool(self._other_ids(earlier, later))

    def names_another_record(self, earlier: Event, later: Event) -> bool:
        """Whether two like events differ in an id that is known not to be made for each try."""
        if not (others := self._other_ids(earlier, later)):
            return False
        texts = (*_asked(earlier), *_asked(later))
        learned = [token.value for text in texts for token in self._learned_in(text)]
        unexplained = {each for each in others if not any(each in value for value in learned)}
        return not unexplained.isdisjoint(self._lasting_ids)

    def ids_of(self, event: Event) -> list[str]:
        """The values that may be noise in a conversation, a service's request or a tool's run."""
        return [each for text in _asked(event) for each in self._ids_in(text)]

    def _ids_in(self, text: _Text) -> list[str]:
        if text not in self._ids:
            ids = []
            for token in self._learned_in(text):
                ids += STAMP.findall(token.value) or [token.value]
            self._ids[text] = ids + STAMP.findall(self.learned_removed_from(text.text, text.path))
        return self._ids[text]

    def conversation_of(self, attempt: Attempt) -> Hashable:
        """What was asked, less noise and what a fallback may reword, as the system prompt."""
        request = attempt.request
        if isinstance(request, ServiceRequest):
            return request.model, request.method, *self._without_noise(_asked(attempt))
        turns = [turn for turn in request.messages if turn.role != "system"] or request.messages
        return tuple(
            (
                turn.role,
                self.removed_from(turn.content),
                turn.attachments,
                *(tool_call.name for tool_call in turn.tool_calls),
            )
            for turn in turns
        )

    def instructions_of(self, attempt: Attempt) -> Hashable:
        """What a request asks for besides its conversation, its sampling options and noise."""
        system = tuple(map(self.removed_from, system_prompt_of(attempt)))
        return system, tuple(attempt.request.tools), repr(attempt.request.schema)

    def _without_noise(self, texts: list[_Text]) -> list[_Text]:
        return [_Text(STAMP.sub("", path), self.removed_from(text, path)) for path, text in texts]

    def _other_ids(self, earlier: Event, later: Event) -> set[str]:
        if _sent(earlier) == _sent(later) and earlier.target == later.target:
            return set()
        before, after = self.ids_of(earlier), self.ids_of(later)
        if len(before) != len(after):
            return {*before, *after}
        elapsed = later.started - earlier.started
        pairs = zip(before, after, strict=True)
        changed = (pair for pair in pairs if pair[0] != pair[1] and not has_ticked(*pair, elapsed))
        return {value for pair in changed for value in pair}

    def _learned_in(self, text: _Text) -> list[_Token]:
        if not self._places:
            return []
        return [
            token
            for token in _tokens(text)
            if not self._places.isdisjoint(token.places) and token.value not in self._given
        ]

    @cached_property
    def _places(self) -> frozenset[str]:
        """The places that hold noise."""
        judged, *controls = self._runs
        own = _noisy_places(judged)
        return frozenset(own.union(*(each.derived(_noisy_places) for each in controls)))

    @cached_property
    def _given(self) -> set[str]:
        """The ids in the calls' arguments. A value that the caller gave names a record."""
        given: set[str] = set()
        for call in self._runs[0].calls:
            for text in _arguments(call):
                given.update(STAMP.findall(text.text), (token.value for token in _tokens(text)))
        return given

    @cached_property
    def _lasting_ids(self) -> set[str]:
        """The ids that outlast a call: those given to one, and those that two calls both send."""
        senders = defaultdict(set)
        stamps_in = cache(STAMP.findall)
        for index, run in enumerate(self._runs):
            for event in run.events:
                for text in _asked(event):
                    for stamp in stamps_in(text.text):
                        senders[stamp].add((index, event.call))
        return self._given | {stamp for stamp, calls in senders.items() if len(calls) > 1}


def _noisy_places(one: Record) -> set[str]:
    """The places at which a run and its control have no value in common, in the same calls."""
    if (other := one.control) is None:
        return set()
    pairs = zip(one.calls[:_MOST_CALLS], other.calls, strict=False)
    same = list(takewhile(lambda pair: _is_same_call(*pair), pairs))
    first, second = _HealthyPart.of(one, len(same)), other.derived(_HealthyPart.of, len(same))
    if first.looks_like(second):
        return set()
    ours, theirs = first.values_by_place(), second.values_by_place()
    return {place for place in ours.keys() & theirs.keys() if ours[place].isdisjoint(theirs[place])}


def _is_same_call(one: Call[Any], other: Call[Any]) -> bool:
    return one.name == other.name and text_arguments(one) == text_arguments(other)


class _HealthyPart(NamedTuple):
    """What the application sent and returned in a run, before a fault could change its course."""

    events: list[Event]
    results: list[_Text]

    @classmethod
    def of(cls, run: Record, most_calls: int) -> "_HealthyPart":
        calls, events = run.calls[:most_calls], run.events
        numbers = {None, *(call.number for call in calls)}
        # The request that meets the first fault was itself made in health.
        end = min((event.start_order for event in events if is_trouble(event)), default=inf)
        results = [
            _Text(path, str(value))
            for call in calls
            if call.end_order < end
            for path, value in (*call.snapshot.leaves, *sorted(call.snapshot.flags, key=repr))
            if isinstance(value, str | int | float)
        ]
        return cls([e for e in events if e.call in numbers and e.start_order <= end], results)

    def looks_like(self, other: "_HealthyPart") -> bool:
        """A quick test that spares most applications, which have no noise, the search for it."""
        events = zip(map(_sent, self.events), map(_sent, other.events), strict=False)
        results = zip(self.results, other.results, strict=False)
        return all(ours == theirs for ours, theirs in (*events, *results))

    def values_by_place(self) -> dict[str, set[str]]:
        """Leaves out what the models said, which the application did not make."""
        replies = (each.reply for each in self.events if isinstance(each, Attempt) and each.reply)
        said = " ".join(f"{reply.text} {reply.tool_calls}" for reply in replies)
        quoted = {token.value for token in _tokens(_Text("", said))}
        texts = {*self.results, *(text for event in self.events for text in _all_texts(event))}
        values = defaultdict(set)
        for token in (token for text in texts for token in _tokens(text)):
            if token.value not in quoted:
                for place in token.places:
                    values[place].add(token.value)
        return values


@lru_cache(maxsize=1024)  # A conversation sends the same turns again and again.
def _tokens(text: _Text) -> tuple[_Token, ...]:
    """The values in a text that could be noise. Our own markers and ids never are."""
    tokens, place, end = [], text.path, 0
    for match in _TOKEN.finditer(text.text, 0, _MOST_CHARACTERS):
        if len(match[0]) < _SHORTEST_TOKEN:
            continue
        # Digits are left out, since the number of a try may stand just before its id.
        gap = _DIGIT.sub("", text.text[max(end, match.start() - _LONGEST_PLACE) : match.start()])
        before = _LAST_WORD.findall(gap)[0]
        place = before if _WORD.match(before) else (place + before)[-_LONGEST_PLACE:]
        end = match.end()
        if not has_stamp(match[0]):
            words = _WORD.findall(place) or [place]
            tokens.append(_Token((place, words[-1]), match[0], match.start()))
    return tuple(tokens)


def _sent(event: Event) -> object:
    return event.fingerprints if isinstance(event, ToolRun) else event.request


def _arguments(call: Call[Any]) -> Iterator[_Text]:
    for given in call.inputs.values():
        for path, value in given.leaves:
            yield _Text(path, str(value))


def _asked(event: Event) -> list[_Text]:
    """The texts that say what is asked for. A model's other options are left out."""
    if isinstance(event, ToolRun):
        return [_Text(f"{event.name}.{name}", text) for name, text in event.fingerprints.items()]
    request = event.request
    if not isinstance(request, ServiceRequest):
        return [_Text("", turn.content) for turn in request.messages]
    is_json = isinstance(request.body, dict | list) and request.content.lstrip()[:1] in b"{["
    payload = payload_of(request.url, request.headers, b"" if is_json else request.content)
    texts = [_Text("path", request.path), _Text("payload", payload)]
    return texts + _json_texts(request.body) if is_json else texts


def _all_texts(event: Event) -> list[_Text]:
    if isinstance(event, ToolRun) or isinstance(event.request, ServiceRequest):
        return _asked(event)
    labels = APIS[event.api].label_fields if event.api in APIS else ()
    body = {name: value for name, value in event.request.body.items() if name not in labels}
    return _asked(event) + _json_texts(body)


def _json_texts(document: object) -> list[_Text]:
    """Everything in a parsed body, however deep. Two bodies may differ anywhere."""
    texts, waiting = [], [("", document)]
    while waiting:
        path, value = waiting.pop()
        if isinstance(value, dict) and value:
            waiting += ((f"{path}.{key}", child) for key, child in value.items())
        elif isinstance(value, list) and value:
            waiting += ((path, child) for child in value)
        else:
            texts.append(_Text(path, str(value)))
    return texts
