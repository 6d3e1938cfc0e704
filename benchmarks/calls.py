"""What a request costs: against the floor, a bare MockTransport, and against llmock."""

import json
import subprocess
from functools import partial

import httpx2
import openai

from benchmarks import scenes
from benchmarks.measuring import cpu_seconds, judge, side_by_side, wall_seconds
from pytest_llmfault import LLMFault, faults

PEER_PYTHON = ".venv-llmock/bin/python"
SCENES = {
    "two 429s with Retry-After 30": (
        scenes.rate_limited,
        faults.rate_limit(retry_after=30, times=2),
    ),
    "a 60 s breaker cycle": (scenes.breaker_cycle, faults.unavailable()),
    "a hang to a 30 s timeout": (scenes.timed_out, faults.hang()),
}


def over_the_floor(client, messages, calls, rounds):
    """Seconds for one call: with a bare transport, and with ours."""
    with LLMFault():
        raw = client.chat.completions.with_raw_response.create(model="gpt-4o", messages=messages)
    # The floor's answer is the same bytes, so the SDK has as much to parse.
    transport = httpx2.MockTransport(
        lambda request: httpx2.Response(200, headers=raw.headers, content=raw.content)
    )
    bare = client.with_options(http_client=httpx2.Client(transport=transport))

    def timed(client):
        ask = partial(client.chat.completions.create, model="gpt-4o", messages=messages)
        ask()  # From here on, the conversation is one that the provider has seen.
        return cpu_seconds(ask, calls)

    def simulated():
        with LLMFault():
            return timed(client)

    return side_by_side(partial(timed, bare), simulated, rounds=rounds)


def healthy_call(client):
    """Returns the floor of the short one, in seconds."""
    conversation = [*scenes.MESSAGES, {"role": "assistant", "content": "It went well."}] * 500
    floors = []
    for name, messages, calls in (
        ("a healthy call", scenes.MESSAGES, 100),
        ("a call with 1,000 earlier turns", conversation + scenes.MESSAGES, 3),
    ):
        floor, ours = over_the_floor(client, messages, calls, rounds=21)
        detail = f"{ours * 1e3:.2f} ms against {floor * 1e3:.2f} ms"
        judge(f"{name}, over the floor", ours / floor, detail, at_most=1.3)
        floors.append(floor)
    return floors[0]


def play(client, scene, fault):
    with LLMFault() as harness:
        harness.inject(fault)
        scene(client)


def main():
    client = openai.OpenAI(api_key="dummy")
    floor = healthy_call(client)
    plays = [partial(wall_seconds, partial(play, client, *scene), 10) for scene in SCENES.values()]
    ours = side_by_side(*plays, rounds=11)
    print("     timing llmock, which takes two and a half minutes of real waiting", flush=True)
    peer = json.loads(subprocess.check_output([PEER_PYTHON, "-m", "benchmarks.llmock_peer"]))
    print(f"     llmock's healthy call takes {peer['healthy'] / floor:.1f} times the floor")
    for (name, (scene, _)), seconds in zip(SCENES.items(), ours, strict=True):
        theirs = peer[scene.__name__]
        detail = f"{seconds * 1e3:.2f} ms against {theirs:.1f} s"
        judge(f"{name}, llmock over ours", theirs / seconds, detail, at_least=2000)
    detail = f"{ours[0] * 1e3:.2f} ms against {peer['patched'] * 1e3:.1f} ms"
    judge(
        "two 429s, llmock with sleep patched over ours",
        peer["patched"] / ours[0],
        detail,
        at_least=3,
    )
