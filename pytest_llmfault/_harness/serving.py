"""`LLMFault.serve`: the harness's provider behind a loopback socket."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import final

from pytest_llmfault._simulation.simulation import Simulation
from pytest_llmfault._subjects import served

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

        Each access gives new dummy keys, so that one process's request is not taken for a retry of
        another process's.
        """
        from pytest_llmfault._transports.server import environment

        return environment(self.url, next(self._callers))

    def __repr__(self) -> str:
        return f"<Served at {self.url}>"


@contextmanager
def serving(simulation: Simulation) -> Iterator[Served]:
    try:
        with served.serving(simulation.provider, shows_port=True) as url:
            yield Served(url)
    except Exception as error:
        # If we refused a request, that is the cause, and the client's own error is only noise.
        simulation.raise_harness_errors(error)
        raise
    simulation.raise_harness_errors()
