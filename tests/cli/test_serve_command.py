"""`llmfault serve`, as a process of its own."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from itertools import takewhile

import openai
import pytest

from pytest_llmfault._cli import main
from tests.cassette.support import as_yaml, said
from tests.sdks import chat
from tests.transports.server.raw import connect, exchange, post


class Serving:
    def __init__(self, process):
        self.process = process
        self.url = process.stdout.readline().removeprefix("# Serving on ").strip()
        exports = takewhile(lambda line: line.startswith("export "), process.stdout)
        self.env = dict(shlex.split(line)[1].split("=", 1) for line in exports)

    def stop(self, number=signal.SIGINT):
        self.process.send_signal(number)
        output, errors = self.process.communicate(timeout=60)
        assert errors == ""
        return self.process.returncode, output


@pytest.fixture
def serve():
    with ExitStack() as exits:

        def start(*arguments, **env):
            process = subprocess.Popen(
                [sys.executable, "-m", "pytest_llmfault", "serve", *map(str, arguments)],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                env=os.environ | env,
            )
            exits.enter_context(process)
            exits.callback(process.kill)
            return Serving(process)

        yield start


@pytest.fixture
def cassette(tmp_path):
    path = tmp_path / "simulated.yaml"
    path.write_text(as_yaml(said("Hi", "From the cassette")))
    return path


@pytest.mark.current_sdks  # older ones put neither their timeout nor their retries in a header
def test_a_clean_session(serve, cassette, tmp_path):
    report = tmp_path / "history.json"
    script = "--fault", "faults.rate_limit(retry_after=0.1)", "--fault", "ok"
    server = serve(*script, "--cassette", cassette, "--json", report, OPENAI_API_KEY="the-real-one")
    assert server.url.startswith("http://127.0.0.1:")
    assert server.env["OPENAI_API_KEY"] == "llmfault-dummy-key"
    assert chat(base_url=server.env["OPENAI_BASE_URL"]) == "From the cassette"
    status, output = server.stop()
    assert status == 0
    assert all(phrase in output for phrase in ("429 rate_limit", "SDK retry", "No findings."))
    assert [each["status"] for each in json.loads(report.read_text())["attempts"]] == [429, 200]


def test_findings_are_shown_and_fail(serve):
    server = serve("--fault", "rate_limit(retry_after=30)")
    assert exchange(server.url, post())[0] == 429
    time.sleep(0.05)
    assert exchange(server.url, post())[0] == 200
    status, output = server.stop(signal.SIGTERM)
    assert status == 1
    assert "ERROR retry-after-ignored" in output
    assert "Timeline, in real seconds" in output


def test_a_fault_that_never_fired_fails(serve):
    status, output = serve("--fault", "hang").stop()
    assert status == 1
    assert "faults.hang() never fired" in output
    assert "allow_unfired" not in output


@pytest.mark.slow
def test_a_cassette_miss_fails(serve, cassette):
    server = serve("--cassette", cassette)
    with pytest.raises(openai.BadRequestError, match="has no recording"):
        chat("Something else", base_url=server.url)
    status, output = server.stop()
    assert (status, "has no recording" in output) == (1, True)


@pytest.mark.slow
def test_a_fault_that_http_cannot_carry_fails_and_loses_no_history(serve):
    server = serve("--fault", "http(500, headers={'bad name': 'x'})")
    assert [exchange(server.url, post())[0] for _ in range(2)] == [400, 200]
    status, output = server.stop()
    assert (status, "#2" in output, "bad name" in output) == (1, True, True)


@pytest.mark.slow
def test_it_stops_while_a_client_waits(serve):
    server = serve("--fault", "stream_stall")
    with connect(server.url) as client:
        client.sendall(post())
        client.recv(1)
        status, output = server.stop()
    assert (status, "stream_stall" in output) == (0, True)


@pytest.mark.slow
def test_the_target_chooses_the_dialect(serve):
    server = serve("--fault", "quota_exhausted", "--target", "deepseek")
    with pytest.raises(openai.APIStatusError, match="Insufficient Balance"):
        chat(base_url=server.env["OPENAI_BASE_URL"])
    assert server.stop()[0] == 0


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["--fault", "ratelimit"], "Did you mean 'rate_limit'?"),
        (["--fault", "crash"], "kill the process"),
        (["--fault", "tool_hang"], "is for a tool"),
        (["--fault", "hang(times=None)", "--fault", "ok"], "can never fire"),
        (["--target", "opnai"], "Did you mean 'openai'?"),
        (["--target", "llm.invalid"], "must name a provider"),
        (["--port", "65536"], "from 0 to 65535"),
        (["--host", ""], "--host is empty"),
        (["--cassette", "missing.yaml"], "missing.yaml is not a file"),
        (["--cassette", "broken.yaml"], "broken.yaml"),
        (["--cassette", "simulated.yaml", "--json", "simulated.yaml"], "would overwrite"),
        (["--json", "broken.yaml/history.json"], "Cannot write broken.yaml/history.json"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_bad_usage_is_refused_before_serving(capsys, monkeypatch, cassette, arguments, phrase):
    monkeypatch.chdir(cassette.parent)
    cassette.with_name("broken.yaml").write_text("{")
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(["serve", *arguments]))
    output = capsys.readouterr()
    assert (output.out, phrase in output.err) == ("", True), output.err


def test_a_port_in_use_is_named(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", "--fault", "hang", "--port", str(port)]) == 2
    assert f"Cannot listen on 127.0.0.1, port {port}" in capsys.readouterr().err
