"""Adds recordings to a file, in vcrpy's layout, all at once or not at all."""

import gzip
import json
import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from pytest_llmfault._cassette import aws_accounts, limits
from pytest_llmfault._cassette.documents import read_document
from pytest_llmfault._cassette.layouts import HeaderPairs, Interaction, read_interactions
from pytest_llmfault._cassette.recordings import Conversation, Matcher, Recording
from pytest_llmfault._cassette.scrubbing import CONVERSATION, Scrubber
from pytest_llmfault._safety import secrets
from pytest_llmfault._safety.files import replace_file

# An interaction, and its recording if it is a model call.
_FileEntry = tuple[Interaction, Recording | None]


def write(
    path: Path,
    new: Sequence[Recording],
    superseded: Collection[Conversation],
    matcher: Matcher,
    environment: Mapping[str, str],
) -> None:
    """Keeps what the file holds now, other than the recordings of `superseded`."""
    target = path.resolve()  # so that writers through different links take the same lock
    target.parent.mkdir(parents=True, exist_ok=True)
    with _locked(target.parent):
        document = read_document(target) if target.exists() else {"interactions": []}
        entries = [
            *_kept(read_interactions(document), superseded, matcher),
            *((recording.interaction, recording) for recording in new),
        ]
        entries = _without_aws_accounts(entries, matcher)
        clean = _scrubbed(entries, matcher, {**environment, **secrets.in_environment()})
        data = _serialize(clean, document.get("metadata"), ".json" in path.suffixes)
        if len(data) > limits.MAX_BYTES:
            raise limits.too_large(" with the new recordings, and was not written")
        replace_file(target, gzip.compress(data, mtime=0) if path.suffix == ".gz" else data)


def _kept(
    interactions: list[Interaction], superseded: Collection[Conversation], matcher: Matcher
) -> Iterator[_FileEntry]:
    room = limits.MAX_BYTES
    for interaction in interactions:
        if recording := next(matcher.recordings([interaction]), None):
            if recording.match.conversation in superseded:
                continue
            interaction = recording.interaction
        elif interaction.header("content-encoding"):
            interaction = interaction.decompressed(room)
        room = max(room - len(interaction.body), 0)
        yield interaction, recording


def _without_aws_accounts(entries: list[_FileEntry], matcher: Matcher) -> list[_FileEntry]:
    """Unlike other cleaning, this may change a conversation. The matcher allows for that."""
    calls = (interaction for interaction, recording in entries if recording)
    accounts = {
        account for call in calls for account in aws_accounts.accounts_of(call, CONVERSATION)
    }
    if not accounts:
        return entries
    clean = (aws_accounts.without_accounts(interaction, accounts) for interaction, _ in entries)
    return [(interaction, next(matcher.recordings([interaction]), None)) for interaction in clean]


def _scrubbed(
    entries: list[_FileEntry], matcher: Matcher, environment: Mapping[str, str]
) -> Iterator[Interaction]:
    scrubber = Scrubber((interaction for interaction, _ in entries), environment)
    for number, (interaction, recording) in enumerate(entries, 1):
        clean = scrubber.scrub(interaction, is_model_call=recording is not None)
        reply = recording and recording.response.reply
        said = [reply.text, *(str(call.arguments) for call in reply.tool_calls)] if reply else []
        if leak := scrubber.leak(clean, " ".join(said)):
            raise limits.Unusable(f"was not written: {leak} of interaction {number}")
        if recording and _replay_behaviour(
            next(matcher.recordings([clean]), None)
        ) != _replay_behaviour(recording):
            raise limits.Unusable(
                f"was not written: without its secrets, interaction {number} would not replay as "
                "it was recorded"
            )
        yield replace(
            clean,
            request_headers=_with_true_length(clean.request_headers, clean.request_body),
            headers=_with_true_length(clean.headers, clean.body),
        )


def _replay_behaviour(recording: Recording | None) -> object:
    """What a recording answers and how, which cleaning must not change."""
    if recording is None:
        return None
    response = recording.response
    fault = response.fault and (response.fault.kind, response.fault.retry_after)
    return recording.match.conversation, response.status, response.reply, fault


def _with_true_length(headers: HeaderPairs, body: bytes) -> HeaderPairs:
    return tuple(
        (name, str(len(body)) if body and name.lower() == "content-length" else value)
        for name, value in headers
    )


def _serialize(interactions: Iterator[Interaction], metadata: Any, as_json: bool) -> bytes:
    # Writing this layout ourselves leaves the choice of vcrpy's version, or of none, to the user.
    entries = [
        {
            "request": {
                "method": interaction.method,
                "uri": interaction.url,
                "body": _as_text(interaction.request_body) or None,
                "headers": _grouped(interaction.request_headers),
            },
            "response": {
                "status": {"code": interaction.status, "message": interaction.reason},
                "headers": _grouped(interaction.headers),
                "body": {"string": _as_text(interaction.body)},
            },
        }
        for interaction in interactions
    ]
    document = {"version": 1, "interactions": entries} | (
        {"metadata": metadata} if metadata else {}
    )
    if not as_json:
        dumper = yaml.CSafeDumper if yaml.__with_libyaml__ else yaml.SafeDumper
        return yaml.dump(document, Dumper=dumper).encode()
    try:
        return f"{json.dumps(document, indent=4)}\n".encode()
    except TypeError:
        raise limits.Unusable("was not written: JSON cannot hold a binary body") from None


def _as_text(body: bytes) -> str | bytes:
    try:
        return body.decode()
    except UnicodeDecodeError:
        return body


def _grouped(headers: HeaderPairs) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for name, value in headers:
        grouped.setdefault(name, []).append(value)
    return grouped


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Makes writers take turns, so that none loses another's recordings.

    Locking the folder leaves no lock file behind. Windows cannot lock a folder, so there the last
    writer wins.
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
