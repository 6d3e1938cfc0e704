"""What the default sweep of a recorded suite costs, and whether it finds what every run would."""

import json
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from benchmarks.measuring import judge

WORDS = ["It", "is", "on", "its", "way", "and", "takes", "five", "days."]
PLUGINS = "pytest_llmfault._plugin,pytest_recording.plugin,xdist.plugin"


def body_for(request):
    if request.get("stream"):
        deltas = [({"content": f" {word}"}, None) for word in WORDS] + [({}, "stop")]
        chunks = ({"choices": [{"index": 0, "delta": d, "finish_reason": f}]} for d, f in deltas)
        return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
    text = '{"label": "billing"}' if "response_format" in request else " ".join(WORDS)
    message, finish = {"role": "assistant", "content": text}, "stop"
    if "tools" in request and len(request["messages"]) == 1:
        call = {"id": "c1", "type": "function", "function": {"name": "look_up", "arguments": "{}"}}
        message, finish = {"role": "assistant", "tool_calls": [call]}, "tool_calls"
    choice = {"index": 0, "message": message, "finish_reason": finish}
    return json.dumps({"model": request["model"], "choices": [choice]})


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200)
        kind = "text/event-stream" if request.get("stream") else "application/json"
        self.send_header("content-type", kind)
        self.end_headers()
        self.wfile.write(body_for(request).encode())

    def log_message(self, *args):
        pass


@contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def pytest_run(folder, url, *flags):
    """The CPU time of a pytest process and its workers, with cached bytecode, and its output."""
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": PLUGINS}
    env |= {"OPENAI_API_KEY": "dummy", "OPENAI_BASE_URL": url, "PYTHONDONTWRITEBYTECODE": ""}
    env.setdefault("PYTHONPYCACHEPREFIX", str(folder / ".bytecode"))
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", *flags]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert "102 passed" in done.stdout, done.stdout + done.stderr
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, done.stdout


def record(folder):
    for name, copy in ("desk.py", "desk.py"), ("suite.py", "test_desk.py"):
        shutil.copy(Path(__file__).with_name("desk") / name, folder / copy)
    with serving() as url:
        pytest_run(folder, url, "--record-mode=once")
    return partial(pytest_run, folder, url)


def findings(output):
    """Each line and rule, warnings included."""
    summary = output.partition("= llmfault sweep =")[2]
    return set(re.findall(r"^(?:Warning: )?(desk\.py:\d+ in \w+: [^,\n]+)", summary, re.MULTILINE))


def runs_in(output):
    return int(re.search(r"swept in (\d+) runs", output)[1])


def measure(run, how, *flags):
    """Judges the default sweep's time, and returns its findings."""
    plain, _ = run(*flags)
    swept, output = run("--llmfault-sweep", *flags)
    detail = f"{swept:.1f} s against {plain:.1f} s, {runs_in(output)} faulted runs"
    judge(f"the default sweep over the plain run, {how}", swept / plain, detail, at_most=5)
    return findings(output)


def main():
    with tempfile.TemporaryDirectory() as folder:
        run = record(Path(folder))  # This warms the caches too.
        found = {"alone": measure(run, "alone"), "with -n2": measure(run, "with -n2", "-n2")}
        seconds, output = run("--llmfault-sweep=all")
    every = findings(output)
    assert every, output
    print(f"     The exhaustive sweep took {seconds:.0f} s for {runs_in(output)} faulted runs.")
    for how, each in found.items():
        differing = sorted(each ^ every)
        work = f"findings unlike the exhaustive sweep's, {how}"
        judge(work, len(differing), f"of {len(every)}: {differing}", at_most=0)
