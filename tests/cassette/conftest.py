import gzip
import json

import openai
import pytest

from tests.cassette.support import as_yaml, completion, events
from tests.loopback import Handler, loopback_server


@pytest.fixture
def cassette(tmp_path):
    """Saves interactions, and returns the file's path."""

    def save(*interactions):
        path = tmp_path / "simulated.yaml"
        path.write_text(as_yaml(*interactions), encoding="utf-8")
        return path

    return save


class Numbering(Handler):
    def answer(self, body):
        server, request = self.server, json.loads(body)
        server.requests.append(request)
        parts = server.parts or ("réponse ", "number ", str(len(server.seen)))
        text = events(*parts) if request.get("stream") else completion("".join(parts))
        status, text = server.script.pop(0) if server.script else (200, text)
        kind = "text/event-stream" if text.startswith("data:") else "application/json"
        headers = {"Content-Type": kind, "Content-Encoding": "gzip", **server.extra_headers}
        return status, headers, gzip.compress(text.encode())


@pytest.fixture
def provider():
    """A loopback provider that numbers its replies. `.client` calls it."""
    with loopback_server(Numbering) as server:
        server.requests, server.script, server.parts, server.extra_headers = [], [], (), {}
        server.url += "/v1"
        server.key = "loopback-key-0123456789"
        with openai.OpenAI(api_key=server.key, base_url=server.url, max_retries=0) as server.client:
            yield server
