"""`LLMFault.serve`: the harness's provider behind a loopback socket."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import final

from pytest_llmfault._harness.simulation import Simulation
from pytest_llmfault._intercept import patches

__tracebackhide__ = True


@final
class Served:
    """A running server. `url` is its address, such as `http://127.0.0.1:40123`."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._callers = itertools.count(1)

    @property
    def env(self) -> dict[str, str]:
        """A whole environment for a subprocess, with the SDKs pointed at the server.

        Each reading has dummy keys of its own, so that one process's request is not taken for a
        retry of another's.
        """
        from pytest_llmfault._server import environment

        return environment(self.url, next(self._callers))

    def __repr__(self) -> str:
        return f"<Served at {self.url}>"


@contextmanager
def serving(simulation: Simulation) -> Iterator[Served]:
    from pytest_llmfault._server import Server  # most tests need no HTTP library of ours

    # The clock of a harness around this one would take over the sleeps that ours lets go.
    for provider in reversed(patches.providers):
        provider.keep_real_time()
    try:
        with Server(simulation.provider) as server:
            yield Served(server.url)
    except Exception as error:
        # What a client made of our refusal is only noise.
        simulation.raise_harness_errors(error)
        raise
    simulation.raise_harness_errors()
