import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest

from tests.cassette.support import as_yaml, completion, events


@pytest.fixture
def cassette(tmp_path):
    """Saves interactions, and returns the file's path."""

    def save(*interactions):
        path = tmp_path / "simulated.yaml"
        path.write_text(as_yaml(*interactions), encoding="utf-8")
        return path

    return save


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        server.seen.append(request)
        parts = server.parts or ("réponse ", "number ", str(len(server.seen)))
        text = events(*parts) if request.get("stream") else completion("".join(parts))
        status, text = server.script.pop(0) if server.script else (200, text)
        body = gzip.compress(text.encode())
        self.send_response(status)
        kind = "text/event-stream" if text.startswith("data:") else "application/json"
        framing = {"Content-Type": kind, "Content-Encoding": "gzip", "Content-Length": len(body)}
        for name, value in (framing | server.extra_headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def provider():
    """A loopback provider that numbers its replies. `.client` calls it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.script, server.parts, server.extra_headers = [], [], (), {}
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.key = "loopback-key-0123456789"
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        with openai.OpenAI(api_key=server.key, base_url=server.url, max_retries=0) as server.client:
            yield server
        server.shutdown()
        thread.join()
