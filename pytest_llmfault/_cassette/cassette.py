"""One harness's place in a cassette."""

import copy
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from http.client import responses as reasons
from pathlib import Path

from pytest_llmfault._cassette.adapting import response_for
from pytest_llmfault._cassette.layouts import Exchange, without_framing
from pytest_llmfault._cassette.limits import naming
from pytest_llmfault._cassette.misses import nearest_diff
from pytest_llmfault._cassette.recordings import Matcher, Recording, unknown_subject
from pytest_llmfault._cassette.tapes import open_tape
from pytest_llmfault._cassette.volatile import Volatile
from pytest_llmfault._cassette.writing import write
from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.project import RECORD_MODES
from pytest_llmfault._model.responses import Response
from pytest_llmfault._model.validation import check_choice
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
        self.path = path.absolute()  # the test may change directory before we save
        self._rerecords = record == "all"
        self._matcher = Matcher(hosts, Volatile.parse(ignore_fields))
        with naming(self.path):
            self._tape = open_tape(self.path, record, self._matcher)
        self._played: set[Recording] = set()
        self._cursors: dict[Hashable, int] = {}

    @property
    def records(self) -> bool:
        """Whether a miss may go to the real transport."""
        return self._tape.records

    def fork(self) -> "Cassette":
        """A cassette that plays from the start, and shares this one's new recordings."""
        fork = copy.copy(self)
        fork._played, fork._cursors = set(), {}
        return fork

    def play(self, request: Request, *, consume: bool) -> Response | None:
        """The next recorded response to `request`, if there is one.

        Without `consume`, the same one is next again.
        """
        with self._tape.lock, naming(self.path):
            groups = self._tape.index.groups
            key = next((key for key in self._groups(request) if key in groups), None)
            if key is None or not (recording := self._next(key, groups[key])):
                return None
            response = response_for(request, recording)
            if consume and response:
                self._played.add(recording)
            return response

    def _groups(self, request: Request) -> Iterator[Hashable]:
        """Where to look, closest first: "400, then 200 without the bad parameter" needs that."""
        *same_mode, either_mode = self._matcher.match(request).groups()
        yield from same_mode
        if not self.records:  # else the real thing is to be had
            yield either_mode
        yield (unknown_subject(request),)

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
        match, index = self._matcher.match(request), self._tape.index
        lines = [f"The cassette {self.path} has no recording of this request."]
        if (match.subject,) in index.groups or (unknown_subject(request),) in index.groups:
            asked, other = ("streamed", "plain") if request.stream else ("plain", "streamed")
            lines.append(f"It has a {other} reply, but one too broken to be played as {asked}.")
        elif index.recordings:
            lines += nearest_diff(match.subject, index.recordings)
        else:
            lines.append("It holds no request to an API that pytest-llmfault knows.")
        lines += (
            f"In ignore_fields, {path!r} names nothing in this request."
            for path in self._matcher.volatile.idle(request.body)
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
        """Keep a real exchange, whose `body` is decompressed. Without `consume`, it plays next."""
        exchange = Exchange(
            method="POST",
            url=url,
            request_headers=tuple(request_headers),
            request_body=request_body,
            status=status,
            reason=reasons.get(status, ""),
            headers=without_framing(tuple(headers)),
            body=body,
        )
        recording = Recording(exchange, request, self._matcher.match(request))
        with self._tape.lock:
            self._tape.index.add(recording)
            self._tape.unsaved.append(recording)
            if consume:
                self._played.add(recording)

    def save(self) -> None:
        """Write the new recordings, if there are any."""
        tape = self._tape
        with tape.lock, naming(self.path):
            if not tape.unsaved:
                return
            subjects = {recording.match.subject for recording in tape.unsaved}
            superseded = subjects - tape.saved if self._rerecords else ()
            write(self.path, tape.unsaved, superseded, self._matcher)
            tape.saved |= subjects
            tape.unsaved.clear()
