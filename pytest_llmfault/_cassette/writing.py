"""Adds recordings to a file, in vcrpy's layout, all at once or not at all."""

import gzip
import os
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_llmfault._cassette import limits
from pytest_llmfault._cassette.atomic import replace_file
from pytest_llmfault._cassette.documents import read_document
from pytest_llmfault._cassette.layouts import Exchange, Headers, read_exchanges
from pytest_llmfault._cassette.recordings import Matcher, Recording, Subject
from pytest_llmfault._cassette.scrubbing import Scrubber


def write(
    path: Path, new: Sequence[Recording], superseded: Collection[Subject], matcher: Matcher
) -> None:
    """Keeps what the file holds now, other than the recordings of `superseded`."""
    target = path.resolve()  # so that writers through different links take the same lock
    target.parent.mkdir(parents=True, exist_ok=True)
    with _locked(target.parent):
        document = read_document(target) if target.exists() else {"interactions": []}
        entries = [
            *_kept(read_exchanges(document), superseded, matcher),
            *map(_with_reply, new),
        ]
        data = _serialize(_scrubbed(entries), document.get("metadata"), ".json" in path.suffixes)
        if len(data) > limits.MAX_BYTES:
            raise limits.too_large(" with the new recordings, and was not written")
        replace_file(target, gzip.compress(data, mtime=0) if path.suffix == ".gz" else data)


def _kept(
    exchanges: list[Exchange], superseded: Collection[Subject], matcher: Matcher
) -> Iterator[tuple[Exchange, str]]:
    room = limits.MAX_BYTES
    for exchange in exchanges:
        if recording := next(matcher.recordings([exchange]), None):
            if recording.match.subject in superseded:
                continue
            entry = _with_reply(recording)
        else:
            entry = exchange.decompressed(room) if exchange.encoding else exchange, ""
        room = max(room - len(entry[0].body), 0)
        yield entry


def _with_reply(recording: Recording) -> tuple[Exchange, str]:
    reply = recording.response.reply
    if reply is None:
        return recording.exchange, ""
    return recording.exchange, " ".join([reply.text, *(str(c.arguments) for c in reply.tool_calls)])


def _scrubbed(entries: list[tuple[Exchange, str]]) -> Iterator[Exchange]:
    scrubber = Scrubber(exchange for exchange, _ in entries)
    for number, (exchange, reply) in enumerate(entries, 1):
        clean = scrubber.scrub(exchange)
        if leak := scrubber.leak(clean, reply):
            raise limits.Unusable(f"was not written: {leak} of interaction {number}")
        yield replace(
            clean,
            request_headers=_with_true_length(clean.request_headers, clean.request_body),
            headers=_with_true_length(clean.headers, clean.body),
        )


def _with_true_length(headers: Headers, body: bytes) -> Headers:
    return tuple(
        (name, str(len(body)) if body and name.lower() == "content-length" else value)
        for name, value in headers
    )


def _serialize(exchanges: Iterator[Exchange], metadata: Any, as_json: bool) -> bytes:
    # Importing vcrpy imports every HTTP client that it can patch, which replaying is spared.
    from vcr.request import Request
    from vcr.serialize import serialize
    from vcr.serializers import jsonserializer, yamlserializer

    cassette: dict[str, Any] = {"requests": [], "responses": [], "metadata": metadata}
    for exchange in exchanges:
        body, headers = exchange.request_body or None, _grouped(exchange.request_headers)
        cassette["requests"].append(Request(exchange.method, exchange.url, body, headers))
        cassette["responses"].append(
            {
                "status": {"code": exchange.status, "message": exchange.reason},
                "headers": _grouped(exchange.headers),
                "body": {"string": exchange.body},
            }
        )
    try:
        text: str = serialize(cassette, jsonserializer if as_json else yamlserializer)
    except TypeError:
        raise limits.Unusable("was not written: JSON cannot hold a binary body") from None
    return text.encode()


def _grouped(headers: Headers) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for name, value in headers:
        grouped.setdefault(name, []).append(value)
    return grouped


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Makes writers take turns, so that none loses another's recordings.

    Locking the folder leaves no lock file behind. Windows cannot, and there the last writer wins.
    """
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
