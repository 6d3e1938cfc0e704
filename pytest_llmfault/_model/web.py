"""What the client of a web application gets: a status, and a body that may be a run of events."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, final

from pytest_llmfault._model.markers import has_marker
from pytest_llmfault._model.values import leaves

_END_OF_STREAM = "[DONE]"  # OpenAI's last event, which many services copy


class WebEvent(NamedTuple):
    """A server-sent event, or one line of JSON."""

    name: str  # Empty unless it has an `event:` field.
    data: Any  # parsed, if it is JSON

    def as_value(self) -> object:
        """The event with its name as a field, so that each kind has a place of its own."""
        if self.data == _END_OF_STREAM:
            return {_END_OF_STREAM: True}
        return {self.name: self.data} if self.name else self.data

    @property
    def is_error(self) -> bool:
        """Whether it has one of the forms in which providers' own streams report an error.

        An event of any other form can still mark a result, by differing from a healthy call's.
        """
        fields = self.data if isinstance(self.data, dict) else {}
        kinds = self.name, fields.get("type"), fields.get("event")
        return bool(fields.get("error")) or any(str(k).lower().endswith("error") for k in kinds)


@final
@dataclass(frozen=True)
class WebResponse:
    status_code: int
    headers: Mapping[str, str] = field(repr=False)  # with names in lower case
    content: bytes = field(repr=False)
    text: str  # Of a body with events, the text that they carry, joined.
    events: Sequence[WebEvent] | None = field(default=None, repr=False)

    def json(self) -> Any:
        return json.loads(self.content)

    @property
    def has_error_event(self) -> bool:
        """Whether the events end in an error. One that more of a reply follows was overcome."""
        for event in reversed(self.events or ()):
            if event.is_error:
                return True
            if any(has_marker(text) for _, text in _texts_in(event)):
                break
        return False


def joined_text(events: Sequence[WebEvent]) -> str:
    """What a client would show. An event that repeats the earlier ones as a whole adds nothing."""
    texts = [each for event in events if not event.is_error for each in _texts_in(event)]
    by_path = defaultdict(list)
    for path, text in texts:
        by_path[path].append(text)
    paths = {path for path, pieces in by_path.items() if has_marker("".join(pieces))}
    if not paths and by_path:  # The pieces of a reply differ, and ids and types mostly do not.
        paths = {max(by_path, key=lambda path: _variety(by_path[path]))}
    shown = ""
    for path, text in texts:
        if path not in paths:
            continue
        if has_marker(shown) and text.startswith(shown):  # Each event holds all of it so far.
            shown = text
        elif not _repeats(text, shown):
            shown += text
    return shown


def _repeats(text: str, shown: str) -> bool:
    """Without a marker, a short piece may well be the same as the one before it."""
    whole = text.strip()
    is_distinctive = has_marker(whole) or " " in whole
    return is_distinctive and "".join(shown.split()).endswith("".join(whole.split()))


def _variety(pieces: Sequence[str]) -> tuple[bool, int, int]:
    return any(" " in piece for piece in pieces), len(set(pieces)), sum(map(len, set(pieces)))


def _texts_in(event: WebEvent) -> Iterator[tuple[str, str]]:
    return ((path, value) for path, value in leaves(event.as_value()) if isinstance(value, str))
