"""Real servers on loopback, which stand for providers, proxies and the user's other services."""

import asyncio
import json
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme

from pytest_llmfault._model.project import projects
from tests.sdks import completion


def event(delta, finish_reason=None):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return f"data: {json.dumps({'choices': [choice]})}\n\n"


EVENTS = "".join(event({"content": text}) for text in ("from ", "the ", "server"))
EVENTS += event({}, "stop") + "data: [DONE]\n\n"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_POST(self):
        asked = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.seen.append(self.path)
        self.server.headers = self.headers
        streams = b'"stream":true' in asked.replace(b" ", b"")
        body = (EVENTS if streams else json.dumps(completion("from the server"))).encode()
        _, redirects, location = self.path.partition("/redirect?to=")
        self.send_response(307 if redirects else 200)
        self.send_header("location", location)
        self.send_header("content-type", "text/event-stream" if streams else "application/json")
        self.send_header("content-length", str(len(body)))
        if self.path != "/keep-alive":
            self.send_header("connection", "close")
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def do_CONNECT(self):
        """Opens a tunnel that leads nowhere, and notes whether anything is sent into it."""
        self.send_response(200)
        self.end_headers()
        self.wfile.flush()
        self.close_connection = True
        if self.rfile.read(1):
            self.server.seen.append(f"tunnel to {self.path}")

    def log_message(self, *args):
        pass


@contextmanager
def serving(context=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.seen = []
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"{'https' if context else 'http'}://{server.host}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


@pytest.fixture(scope="module")
def _running_servers():
    with serving() as first, serving() as second:
        yield first, second


@pytest.fixture
def server(_running_servers):
    _running_servers[0].seen.clear()
    return _running_servers[0]


@pytest.fixture
def provider(_running_servers, monkeypatch):
    """A second server, registered as a provider's host."""
    provider = _running_servers[1]
    provider.seen.clear()
    monkeypatch.setattr(projects[-1], "hosts", {provider.host: "openai"})
    return provider


@pytest.fixture
def tls_server(tmp_path):
    authority = trustme.CA()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with serving(context) as server:
        server.authority = str(tmp_path / "authority.pem")
        authority.cert_pem.write_to_path(server.authority)
        yield server


@pytest.fixture
def on_uvloop():
    uvloop = pytest.importorskip("uvloop")

    def run(coroutine):
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            return runner.run(coroutine)

    return run
