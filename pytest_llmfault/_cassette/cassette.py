"""Plays a cassette file's recordings in order, and collects new ones."""

import copy
import gc
import os
import re
import sys
import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from http.client import responses as reasons
from pathlib import Path

from pytest_llmfault._cassette.by_stage import RepliesByStage
from pytest_llmfault._cassette.documents import read_document
from pytest_llmfault._cassette.ignored_fields import IgnoredFields
from pytest_llmfault._cassette.layouts import Interaction, read_interactions
from pytest_llmfault._cassette.limits import errors_named_for
from pytest_llmfault._cassette.misses import missing_file, nearest_diff
from pytest_llmfault._cassette.recordings import (
    Conversation,
    Index,
    Matcher,
    Recording,
    unknown_conversation,
)
from pytest_llmfault._cassette.writing import write
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.responses import Response, decoded_headers
from pytest_llmfault._model.validation import RECORD_MODES, check_choice
from pytest_llmfault._safety import secrets
from pytest_llmfault._wire import Hosts


class Cassette:
    """Plays a file's recordings, and collects new ones. Safe to share between threads."""

    def __init__(
        self,
        path: Path,
        *,
        record: str,
        ignore_fields: Sequence[str | re.Pattern[str]],
        hosts: Hosts,
    ) -> None:
        check_choice("record mode", record, RECORD_MODES)
        self.path = path.absolute()  # The test may change directory before we save.
        self._rerecords = record == "all"
        self._matcher = Matcher(hosts, IgnoredFields.parse(ignore_fields))
        with errors_named_for(self.path):
            self._contents = _open(self.path, record, self._matcher)
        self._played: set[Recording] = set()
        self._cursors: dict[Hashable, int] = {}

    @property
    def records(self) -> bool:
        """Whether a miss may go to the real transport."""
        return self._contents.records

    def by_stage(self) -> RepliesByStage:
        with errors_named_for(self.path):
            replies = RepliesByStage(self._contents.index.recordings)
        if not replies:
            raise HarnessError(f"The cassette {self.path} holds no whole reply of a model.")
        return replies

    def rewound(self) -> "Cassette":
        """A cassette that plays from the start, and shares this one's new recordings."""
        rewound = copy.copy(self)
        rewound._played, rewound._cursors = set(), {}
        return rewound

    def play(self, request: Request, *, consume: bool) -> Response | None:
        """The next recorded response to `request`, if there is one.

        Without `consume`, the same one is next again.
        """
        with self._contents.lock, errors_named_for(self.path):
            groups = self._contents.index.groups
            key = next((key for key in self._groups(request) if key in groups), None)
            if key is None or not (recording := self._next(key, groups[key])):
                return None
            response = recording.response_for(request)
            if consume and response:
                self._played.add(recording)
            return response

    def _groups(self, request: Request) -> Iterator[Hashable]:
        """Keys to try, closest first, so that a retry without a bad parameter finds its 200."""
        for match in self._matcher.matches(request):
            *same_mode, either_mode = match.groups()
            yield from same_mode
            if not self.records:  # When recording, a real reply is better than a converted one.
                yield either_mode
        yield (unknown_conversation(request),)

    def _next(self, key: Hashable, group: list[Recording]) -> Recording | None:
        cursor = self._cursors.get(key, 0)
        while cursor < len(group) and group[cursor] in self._played:
            cursor += 1
        self._cursors[key] = cursor
        if cursor < len(group):
            return group[cursor]
        return None if self.records else group[-1]

    def explain_miss(self, request: Request) -> str:
        """Why `play` found nothing, and what to do about it."""
        match, index = self._matcher.match(request), self._contents.index
        lines = [f"The cassette {self.path} has no recording of this request."]
        if (match.conversation,) in index.groups or (
            unknown_conversation(request),
        ) in index.groups:
            asked, other = ("streamed", "plain") if request.stream else ("plain", "streamed")
            lines.append(f"It has a {other} reply, but one too broken to be played as {asked}.")
        elif index.recordings:
            lines += nearest_diff(match.conversation, index.recordings)
        else:
            lines.append("It holds no request to an API that pytest-llmfault knows.")
        lines += (
            f"In ignore_fields, {path!r} names nothing in this request."
            for path in self._matcher.ignored.unused(request.body)
        )
        lines.append(
            "Record it with pytest --llmfault-record=new_episodes, "
            "or name what changes between runs in ignore_fields=."
        )
        return "\n".join(lines)

    def add(
        self,
        request: Request,
        *,
        url: str,
        request_headers: Iterable[tuple[str, str]],
        request_body: bytes,
        status: int,
        headers: Iterable[tuple[str, str]],
        body: bytes,
        consume: bool = True,
    ) -> None:
        """Keep a real interaction, with its `body` decompressed. Unless consumed, it plays next."""
        interaction = Interaction(
            method="POST",
            url=url,
            request_headers=tuple(request_headers),
            request_body=request_body,
            status=status,
            reason=reasons.get(status, ""),
            headers=decoded_headers(headers),
            body=body,
        )
        recording = Recording(interaction, request, self._matcher.match(request))
        with self._contents.lock:
            self._contents.index.add(recording)
            self._contents.unsaved.append(recording)
            self._contents.secrets |= secrets.in_environment()
            if consume:
                self._played.add(recording)

    def save(self) -> None:
        """Write the new recordings, if there are any."""
        contents = self._contents
        with contents.lock, errors_named_for(self.path):
            if not contents.unsaved:
                return
            conversations = {
                match.conversation
                for recording in contents.unsaved
                for match in self._matcher.matches(recording.request)
            }
            superseded = conversations - contents.saved if self._rerecords else ()
            write(self.path, contents.unsaved, superseded, self._matcher, contents.secrets)
            contents.saved |= conversations
            contents.unsaved.clear()


@dataclass
class _Contents:
    """The recordings that a test may play, and those of them that are not yet on disk."""

    index: Index
    records: bool = False
    unsaved: list[Recording] = field(default_factory=list)
    saved: set[Conversation] = field(default_factory=set)
    # The secrets that the environment held when the calls were made. Those that the test set may be
    # gone by the time that the file is written.
    secrets: dict[str, str] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)


def _open(path: Path, record: str, matcher: Matcher) -> _Contents:
    if record == "none":
        return _read(path, record, matcher)
    # Hypothesis makes a harness for each example, and each would pay for the same calls again.
    kept = _kept_for(os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0])
    key = (path.absolute(), record, matcher)
    hypothesis = sys.modules.get("hypothesis")
    if key not in kept or not (hypothesis and hypothesis.currently_in_test_context()):
        kept[key] = _read(path, record, matcher)
    return kept[key]


@lru_cache(maxsize=1)
def _kept_for(test: str) -> dict[tuple[Path, str, Matcher], _Contents]:
    return {}


def _read(path: Path, record: str, matcher: Matcher) -> _Contents:
    if not path.exists():
        if record == "none":
            raise HarnessError(missing_file(path))
        return _Contents(Index(), records=True)
    # Mode "all" reads the file too, so that an unusable file is refused before a call is paid for.
    stat = path.stat()
    version = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    index = _load(path.absolute(), version, matcher)
    if record in ("none", "once"):
        return _Contents(index)
    return _Contents(Index(index.recordings if record == "new_episodes" else ()), records=True)


@lru_cache(maxsize=8)
def _load(path: Path, version: tuple[int, ...], matcher: Matcher) -> Index:
    # Parsing makes many objects and no cycles, so garbage collection would only waste time.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return Index(matcher.recordings(read_interactions(read_document(path))))
    finally:
        if collecting:
            gc.enable()
