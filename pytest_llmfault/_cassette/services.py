"""Plays the recordings of a cassette that belong to a declared service."""

from collections import Counter
from collections.abc import Hashable, Iterator
from functools import lru_cache
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

from pytest_llmfault._cassette import aws_accounts, limits
from pytest_llmfault._cassette.documents import read_document
from pytest_llmfault._cassette.layouts import Interaction, read_interactions
from pytest_llmfault._cassette.scrubbing import without_named_secrets
from pytest_llmfault._model.responses import Response
from pytest_llmfault._model.services import ServiceRequest
from pytest_llmfault._wire import services
from pytest_llmfault._wire.documents import load


class ServiceRecordings:
    """Matches the method and the URL, as vcrpy does, and prefers a recording of the same body."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._played: Counter[Hashable] = Counter()

    def play(self, request: ServiceRequest) -> Response | None:
        """The next recorded response. The last one repeats."""
        if not self._path.exists():
            return None
        with limits.errors_named_for(self._path):
            recorded = _read(self._path, self._path.stat().st_mtime_ns)
            addresses = (_address(request.method, url) for url in _spellings(request.url))
            found = next((recorded[address] for address in addresses if address in recorded), [])
            body = load(request.content) or request.content
            alike = [e for e in found if (load(e.request_body) or e.request_body) == body] or found
            if not alike:
                return None
            key = tuple(map(id, alike))
            played = alike[min(self._played[key], len(alike) - 1)].decompressed(limits.MAX_BYTES)
        self._played[key] += 1
        return services.adopt(played.status, played.headers, played.body)


def _spellings(url: str) -> Iterator[str]:
    """The URL as it is, and then as it may appear in a file whose secrets were removed."""
    yield url
    yield (clean := without_named_secrets(url))
    yield from (aws_accounts.hidden(clean, accounts) for accounts in aws_accounts.guesses(clean))


def _address(method: str, url: str) -> Hashable:
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    query = tuple(sorted(parse_qsl(parts.query)))
    return method.upper(), parts.hostname, port, unquote(parts.path) or "/", query


@lru_cache(maxsize=8)
def _read(path: Path, version: int) -> dict[Hashable, list[Interaction]]:
    found: dict[Hashable, list[Interaction]] = {}
    for interaction in read_interactions(read_document(path)):
        found.setdefault(_address(interaction.method, interaction.url), []).append(interaction)
    return found
