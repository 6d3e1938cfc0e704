"""Where a healthy call's time goes, by layer. Run it as `python -m benchmarks call_profile`.

It samples the stack, since tracing every call would charge most to the smallest functions.
"""

import signal
from collections import Counter

import openai

from benchmarks import scenes
from pytest_llmfault import LLMFault

OUTSIDE = "the SDK and httpx2"


def layer_of(frame):
    """The layer of the innermost frame that is ours or the SDK's."""
    while frame is not None:
        package, _, module = frame.f_globals.get("__name__", "").partition(".")
        if package == "pytest_llmfault":
            return module.partition(".")[0]
        if package == "openai" or (package, module) == ("httpx2", "_client"):
            break
        frame = frame.f_back
    return OUTSIDE


def main():
    client = openai.OpenAI(api_key="dummy")
    samples = Counter()
    signal.signal(signal.SIGPROF, lambda _, frame: samples.update([layer_of(frame)]))
    for _ in range(300):
        with LLMFault():
            scenes.ask(client)
            signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
            for _ in range(100):
                scenes.ask(client)
            signal.setitimer(signal.ITIMER_PROF, 0)
    for layer, count in samples.most_common():
        print(f"     {layer:<20} {count / samples.total():6.1%}")
