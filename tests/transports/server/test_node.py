"""The official Node client, in a process of its own."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from pytest_llmfault import SpecViolation, faults, specs

FOLDER = Path(__file__).parent / "node"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (FOLDER / "node_modules").is_dir() and not os.environ.get("CI"),
        reason="needs `npm install --no-package-lock --prefix tests/transports/server/node`",
    ),
]


@pytest.fixture
def node(llmfault, server):
    def ask(api="chat", stream=False, **options):
        order = json.dumps({"api": api, "stream": stream, "options": options})
        command = ["node", FOLDER / "client.js", order]
        call = llmfault.run(subprocess.check_output, command, env=server.env, timeout=120)
        return json.loads(call.result())

    return ask


@pytest.mark.parametrize(("api", "stream"), [("chat", False), ("chat", True), ("responses", False)])
def test_a_healthy_reply(llmfault, node, api, stream):
    llmfault.reply("Grüße aus Oslo")
    assert node(api, stream) == {"text": "Grüße aus Oslo", "error": None, "status": None}


def test_its_retries_keep_to_their_policy_and_no_other(llmfault, node):
    llmfault.inject(faults.rate_limit(retry_after=1), "connection_reset")
    assert node()["error"] is None
    assert [attempt.sdk_retry for attempt in llmfault.history.attempts] == [0, 1, 2]
    assert llmfault.history.waits[0] >= 0.99
    assert llmfault.check(specs.Retry(3, backoff=specs.Backoff(0.5, scale=(0.75, 1)))) == []
    with pytest.raises(SpecViolation):
        llmfault.check(specs.Retry(2))


@pytest.mark.parametrize(
    ("kind", "error", "status"),
    [
        ("rate_limit", "RateLimitError", 429),
        ("auth_error", "AuthenticationError", 401),
        ("bad_gateway", "InternalServerError", 502),
        ("connect_error", "APIConnectionError", None),
        ("connection_reset", "APIConnectionError", None),
    ],
)
def test_a_fault_becomes_its_own_exception(llmfault, node, kind, error, status):
    llmfault.inject(kind)
    assert node(maxRetries=0) == {"text": "", "error": error, "status": status}


def test_its_timeout_is_known_from_the_hang_up(llmfault, node):
    llmfault.inject("hang")
    assert node(maxRetries=0, timeout=1500)["error"] == "APIConnectionTimeoutError"
    assert llmfault.check(specs.Timeouts(read=1.5)) == []
    with pytest.raises(SpecViolation, match="timeouts-read-exceeded"):
        llmfault.check(specs.Timeouts(read=0.01))


@pytest.mark.parametrize("kind", ["stream_error", "stream_cut", "stream_truncated"])
def test_a_broken_stream_delivers_its_start(llmfault, node, kind):
    llmfault.inject(getattr(faults, kind)(after=2))
    seen = node(stream=True)
    (attempt,) = llmfault.history.attempts
    assert seen["text"] == attempt.reply.text != attempt.intact.text
    assert (seen["error"] is None) == (kind == "stream_truncated")
