"""Times the scenes against llmock on loopback, in its own environment. Prints seconds as JSON."""

import json
import statistics
import time
from unittest import mock

import openai
from llmock.pytest_plugin import LLMock
from llmock.testing import LLMockServer

from benchmarks import scenes
from tests.offline import block_network


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main():
    block_network()
    with LLMockServer() as server:
        llmock = LLMock(server)
        client = openai.OpenAI(base_url=llmock.base_url(), api_key="dummy")

        def scene(arrange, play):
            llmock.reset()
            arrange()
            play(client)

        def rate_limited():
            scene(lambda: llmock.rate_limit(times=2, retry_after=30), scenes.rate_limited)

        healthy = [timed(lambda: scenes.ask(client)) for _ in range(300)]
        with mock.patch("time.sleep"):
            patched = [timed(rate_limited) for _ in range(50)]
        results = {
            "healthy": statistics.median(healthy),
            "patched": statistics.median(patched),
            "rate_limited": timed(rate_limited),
            "breaker_cycle": timed(lambda: scene(lambda: llmock.fail(503), scenes.breaker_cycle)),
            "timed_out": timed(lambda: scene(lambda: llmock.delay(31), scenes.timed_out)),
        }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
