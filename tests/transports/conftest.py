"""Real servers on loopback, which stand for providers, proxies and the user's other services."""

import asyncio
import json
import ssl

import pytest
import trustme

from pytest_llmfault._simulation.project import current_project
from tests import loopback


def event(delta, finish_reason=None):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return f"data: {json.dumps({'choices': [choice]})}\n\n"


EVENTS = "".join(event({"content": text}) for text in ("from ", "the ", "server"))
EVENTS += event({}, "stop") + "data: [DONE]\n\n"


class Handler(loopback.Handler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def answer(self, body):
        self.server.headers = self.headers
        status, headers, reply = super().answer(body)
        if b'"stream":true' in body.replace(b" ", b""):
            headers, reply = {"content-type": "text/event-stream"}, EVENTS.encode()
        if self.path != "/keep-alive":
            headers["connection"] = "close"
        _, redirects, headers["location"] = self.path.partition("/redirect?to=")
        return 307 if redirects else status, headers, reply

    def do_CONNECT(self):
        """Opens a tunnel that leads nowhere, and notes whether anything is sent into it."""
        self.send_response(200)
        self.end_headers()
        self.wfile.flush()
        self.close_connection = True
        if self.rfile.read(1):
            self.server.seen.append(f"tunnel to {self.path}")


def serving(context=None):
    return loopback.loopback_server(Handler, tls=context)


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
    monkeypatch.setitem(current_project().hosts, provider.host, "openai")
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
