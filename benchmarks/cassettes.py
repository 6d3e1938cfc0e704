"""Replay speed against vcrpy, and how it grows.

Both replay the same simulated file, side by side, in CPU time: load it, then make each recorded
call once through the openai SDK. vcrpy runs with its defaults, which do not compare bodies, and so
with its fastest matching.
"""

import itertools
import json
import shutil
import tempfile
from functools import partial
from pathlib import Path

import openai
import vcr
import yaml

from benchmarks.measuring import cpu_seconds, judge, peak_bytes, side_by_side
from pytest_llmfault import LLMFault

_copies = itertools.count()


def question(number):
    return {"model": "gpt-4o", "messages": [{"role": "user", "content": f"Question {number}"}]}


def interaction(number):
    message = {"role": "assistant", "content": f"Answer {number}"}
    reply = {
        "id": f"chatcmpl-simulated-{number}",
        "object": "chat.completion",
        "created": 0,
        "model": "gpt-4o",
        "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 9, "completion_tokens": 3, "total_tokens": 12},
    }

    def headers(count):  # as many as a real recording has
        others = {f"x-header-{n}": [f"value-{n}"] for n in range(count)}
        return {"content-type": ["application/json"], **others}

    return {
        "request": {
            "body": json.dumps(question(number)),
            "headers": headers(14),
            "method": "POST",
            "uri": "https://api.openai.com/v1/chat/completions",
        },
        "response": {
            "body": {"string": json.dumps(reply)},
            "headers": headers(19),
            "status": {"code": 200, "message": "OK"},
        },
    }


def write(folder, size):
    path = folder / f"{size}.yaml"
    document = {"interactions": [interaction(n) for n in range(size)], "version": 1}
    path.write_text(yaml.dump(document, Dumper=yaml.CSafeDumper))
    return path


def ours(path):
    return LLMFault(cassette=path)


def theirs(path):
    return vcr.use_cassette(str(path), record_mode="none")


def replay(player, path, client):
    """The CPU seconds taken, on a copy that no cache has seen."""
    copy = shutil.copy(path, path.with_name(f"copy-{next(_copies)}.yaml"))

    def play_all():
        with player(copy):
            for number in range(int(path.stem)):
                answer = client.chat.completions.create(**question(number))
                assert answer.choices[0].message.content == f"Answer {number}"

    return cpu_seconds(play_all)


def main():
    client = openai.OpenAI(api_key="dummy", max_retries=0)
    with tempfile.TemporaryDirectory() as folder:
        warm, small, large = (write(Path(folder), size) for size in (10, 1_000, 10_000))
        for player in (ours, theirs):
            replay(player, warm, client)
        runs = [
            partial(replay, player, path, client)
            for player, path in [(theirs, small), (ours, small), (ours, large)]
        ]
        vcrpy, few, many = side_by_side(*runs, rounds=2, warm_up=False)
        detail = f"{few:.2f} s against {vcrpy:.2f} s"
        judge("1,000 interactions, vcrpy over ours", vcrpy / few, detail, at_least=10)
        detail = f"{many:.2f} s against {few:.2f} s"
        judge("time on 10,000 interactions over 1,000", many / few, detail, at_most=12)
        few, many = map(peak_bytes, runs[1:])
        detail = f"{many / 2**20:.0f} MiB against {few / 2**20:.0f} MiB"
        judge("memory on 10,000 interactions over 1,000", many / few, detail, at_most=12)
