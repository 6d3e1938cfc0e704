"""The server as an HTTP server: framing, refusals, and real breaks."""

import gzip
import json
import threading
import time
import zlib
from contextlib import ExitStack
from http.client import IncompleteRead

import brotli
import pytest

from pytest_llmfault import LLMFault, faults
from pytest_llmfault._transports.server.connection import MAX_BODY
from tests.transports.server.raw import (
    CHAT,
    connect,
    exchange,
    head,
    post,
    read_to_the_end,
    response_on,
)

BODY = json.dumps(CHAT).encode()
STREAM = CHAT | {"stream": True}


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def text_of(document):
    return document["choices"][0]["message"]["content"]


def test_a_connection_is_kept_alive_across_replies_errors_and_refusals(llmfault, server):
    llmfault.inject("ok", "rate_limit", faults.http(204, body="dropped"))
    requests = [post(STREAM), post(), post(), post(b"{"), post()]
    statuses = []
    with connect(server.url) as client:
        for request in requests:
            client.sendall(request)
            with response_on(client) as response:
                response.read()
                statuses.append(response.status)
    assert statuses == [200, 429, 204, 400, 200]


def test_a_request_sent_during_a_wait_is_answered_next(llmfault, server):
    llmfault.inject(faults.latency(0.2), "auth_error")
    with connect(server.url) as client:
        client.sendall(post())
        until(lambda: llmfault.history.attempts)
        client.sendall(post(CHAT, "connection: close"))
        answers = read_to_the_end(client)
    assert 0 == answers.index(b"HTTP/1.1 200") < answers.index(b"HTTP/1.1 401")


def test_http_1_0(llmfault, server):
    llmfault.reply("Hello")
    status, document = exchange(server.url, post().replace(b"HTTP/1.1", b"HTTP/1.0"))
    assert (status, text_of(document)) == (200, "Hello")


def test_a_chunked_body(llmfault, server):
    chunks = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in (BODY[:9], BODY[9:], b""))
    assert exchange(server.url, head("transfer-encoding: chunked") + chunks)[0] == 200
    assert llmfault.history.attempts[0].request.body == CHAT


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [("gzip", gzip.compress), ("Deflate", zlib.compress), ("br", brotli.compress)],
)
def test_a_compressed_body(llmfault, server, encoding, compress):
    assert exchange(server.url, post(compress(BODY), f"content-encoding: {encoding}"))[0] == 200
    assert llmfault.history.attempts[0].request.body == CHAT


def test_a_client_that_expects_100_continue_gets_it(server):
    with connect(server.url) as client:
        client.sendall(head(f"content-length: {len(BODY)}", "expect: 100-continue"))
        assert client.recv(100).startswith(b"HTTP/1.1 100")
        client.sendall(BODY)
        assert client.recv(100).startswith(b"HTTP/1.1 200")


def test_head_gets_no_body(server):
    with connect(server.url) as client:
        client.sendall(head("connection: close", method="HEAD", path="/"))
        answer = read_to_the_end(client)
    assert answer.startswith(b"HTTP/1.1 404")
    assert answer.endswith(b"\r\n\r\n")


@pytest.mark.parametrize("value", ["NOT_GIVEN", "nan", "-1", "", "9" * 5000, "²"], ids=range(6))
def test_senseless_sdk_headers_are_ignored(llmfault, server, value):
    lines = f"x-stainless-read-timeout: {value}", f"x-stainless-retry-count: {value}"
    assert exchange(server.url, post(CHAT, *lines))[0] == 200
    (attempt,) = llmfault.history.attempts
    assert (attempt.timeouts.read, attempt.sdk_retry) == (None, 0)


def oversized_chunk():
    return head("transfer-encoding: chunked") + b"%x\r\n" % (MAX_BODY + 1) + bytes(MAX_BODY + 1)


REFUSED = {
    "not HTTP": (lambda: b"hello\r\n\r\n", 400, "not plain HTTP/1.1"),
    "TLS": (lambda: b"\x16\x03\x01\x02\x00\x01", 400, "not plain HTTP/1.1"),
    "bad length": (lambda: head("content-length: many"), 400, "Content-Length"),
    "bad chunk": (lambda: head("transfer-encoding: chunked") + b"zz\r\n", 400, "chunk header"),
    "long head": (lambda: head("x-filler: " + "x" * 200_000), 431, "too long"),
    "not JSON": (lambda: post(b"model=gpt-4o"), 400, "must be a JSON object"),
    "not UTF-8": (lambda: post(b'{"model": "\xff"}'), 400, "must be a JSON object"),
    "deep JSON": (lambda: post(b"[" * 100_000), 400, "must be a JSON object"),
    "other path": (lambda: post(path="/v1/files"), 404, "/chat/completions"),
    "other method": (lambda: head(method="GET"), 404, "GET /v1/chat/completions is not simulated"),
    "other encoding": (lambda: post(BODY, "content-encoding: gzi"), 415, "Did you mean 'gzip'?"),
    "damaged gzip": (lambda: post(BODY, "content-encoding: gzip"), 400, "damaged gzip"),
    "declared too large": (lambda: head(f"content-length: {MAX_BODY + 1}"), 413, "64 MiB"),
    "sent too large": (lambda: post(bytes(MAX_BODY + 1)), 413, "64 MiB"),
    "chunked too large": (oversized_chunk, 413, "64 MiB"),
    "expands too large": (
        lambda: post(gzip.compress(bytes(MAX_BODY + 1), 1), "content-encoding: gzip"),
        413,
        "64 MiB",
    ),
}


@pytest.mark.parametrize(("make", "status", "phrase"), REFUSED.values(), ids=REFUSED)
def test_a_bad_request_is_refused_clearly_and_uses_no_fault(llmfault, server, make, status, phrase):
    llmfault.inject("rate_limit")
    refused, document = exchange(server.url, make())
    assert refused == status
    assert phrase in document["error"]["message"]
    assert exchange(server.url, post())[0] == 429
    assert len(llmfault.history.attempts) == 1


def test_a_refusal_does_not_quote_a_header(server):
    status, document = exchange(server.url, head("authorization Bearer not-for-logs"))
    assert status == 400
    assert "not-for-logs" not in str(document)


def test_clients_that_idle_or_leave_halfway_hold_nobody_up(llmfault, server):
    with connect(server.url), connect(server.url) as slow:
        slow.sendall(post()[:-5])
        with connect(server.url) as leaving:
            leaving.sendall(post()[:-5])
        assert exchange(server.url, post())[0] == 200
    assert len(llmfault.history.attempts) == 1


@pytest.mark.parametrize("kind", ["connection_reset", "connect_error"])
def test_a_reset_is_a_real_one(llmfault, server, kind):
    llmfault.inject(kind)
    with pytest.raises(ConnectionResetError, match="reset by peer"):
        exchange(server.url, post())


@pytest.mark.parametrize("body", [CHAT, STREAM], ids=["plain", "stream"])
def test_a_cut_closes_in_the_middle_of_the_body(llmfault, server, body):
    llmfault.inject("stream_cut")
    with connect(server.url) as client:
        client.sendall(post(body))
        with response_on(client) as response, pytest.raises(IncompleteRead) as raised:
            response.read()
    assert raised.value.partial


@pytest.mark.parametrize(
    "fault", [faults.hang(), faults.stream_stall(), faults.trickle()], ids=repr
)
def test_a_hang_up_during_a_wait_ends_the_attempt(llmfault, server, fault):
    llmfault.inject(fault)
    with connect(server.url) as client:
        client.sendall(post(STREAM))
        until(lambda: llmfault.history.attempts)
        time.sleep(0.05)
        assert llmfault.history.attempts[0].outcome == "pending"
    until(lambda: llmfault.history.attempts[0].outcome == "cancelled")
    (attempt,) = llmfault.history.attempts
    assert attempt.ended - attempt.started >= 0.05


def test_a_declared_timeout_ends_the_attempt_but_not_the_silence(llmfault, server):
    llmfault.inject("hang")
    with connect(server.url) as client:
        client.sendall(post(CHAT, "x-stainless-read-timeout: 0.01"))
        until(lambda: any(attempt.timed_out for attempt in llmfault.history.attempts))
        client.settimeout(0.05)
        with pytest.raises(TimeoutError):
            client.recv(1)


def test_the_end_of_the_block_closes_everything():
    before = set(threading.enumerate())
    with LLMFault() as llmfault, ExitStack() as clients:
        llmfault.inject(faults.hang(times=20), "ok")
        llmfault.reply("x" * 2**23)  # more than the kernel will take from us unread
        with llmfault.serve() as server:
            idle, *waiting, deaf = (clients.enter_context(connect(server.url)) for _ in range(22))
            for client in waiting:
                client.sendall(post())
            until(lambda: len(llmfault.history.attempts) == 20)
            deaf.sendall(post())
            deaf.recv(1)
        assert set(threading.enumerate()) <= before
        assert [client.recv(1) for client in (idle, *waiting)] == [b""] * 21
        # Those clients had not given up, so the history must not say that they did.
        assert {attempt.outcome for attempt in llmfault.history.attempts[:20]} == {"pending"}
