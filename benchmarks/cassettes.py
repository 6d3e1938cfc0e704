"""Replay speed against vcrpy, and how it grows: `python -m benchmarks.cassettes`.

Both replay the same simulated file, side by side, in CPU time: load it, then make each recorded
call once through the openai SDK. vcrpy runs with its defaults, which do not compare bodies, and so
with its fastest matching. Exits 1 if a target is missed.
"""

import gc
import itertools
import json
import shutil
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import openai
import vcr
import yaml

from pytest_llmfault import LLMFault
from tests.offline import block_network

SPEEDUP_TARGET = 10
GROWTH_LIMIT = 1.5  # of the cost per interaction, from 1,000 to 10,000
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
    gc.collect()
    start = time.process_time()
    with player(copy):
        for number in range(int(path.stem)):
            answer = client.chat.completions.create(**question(number))
            assert answer.choices[0].message.content == f"Answer {number}"
    return time.process_time() - start


def peak_bytes(path, client):
    tracemalloc.start()
    replay(ours, path, client)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main():
    block_network()
    client = openai.OpenAI(api_key="dummy", max_retries=0)
    with tempfile.TemporaryDirectory() as name:
        warm, small, large = (write(Path(name), size) for size in (10, 1_000, 10_000))
        for player in (ours, theirs):
            replay(player, warm, client)
        rounds = [[replay(player, small, client) for player in (ours, theirs)] for _ in range(2)]
        our_time, their_time = map(min, zip(*rounds, strict=True))
        time_growth = replay(ours, large, client) / our_time / 10
        memory_growth = peak_bytes(large, client) / peak_bytes(small, client) / 10
    speedup = their_time / our_time
    print(f"1,000 interactions: {our_time:.2f} s, vcrpy {their_time:.2f} s: {speedup:.1f}x as fast")
    print(f"Per interaction, 10,000 against 1,000: time {time_growth:.2f}x, ", end="")
    print(f"peak memory {memory_growth:.2f}x")
    return speedup < SPEEDUP_TARGET or max(time_growth, memory_growth) > GROWTH_LIMIT


if __name__ == "__main__":
    sys.exit(main())
