"""A program whose HTTP stack cannot be intercepted, so that it asks our server, in real time."""

import os
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from unittest import mock

from pytest_llmfault._model.observations import Observation
from pytest_llmfault._simulation.simulation import MethodCall, Simulation
from pytest_llmfault._subjects.subject import Conditions, OpenWorkspace, Play, Subject
from pytest_llmfault._transports.server import LOOPBACK, Server, variables

CALL_LIMIT = 10  # A scenario that takes more seconds than this is stopped, and not judged.


class _OutOfTime(BaseException):
    """Not an `Exception`, which the application might catch."""


class ServedProgram(Subject):
    """Gives each scenario of another subject a server, always at the same address."""

    can_overlap = can_cancel = False

    def __init__(self, simulation: Simulation, load: Callable[[], Subject]) -> None:
        """`load` imports the program, which may read the server's address as it is imported."""
        with socket.create_server((LOOPBACK, 0)) as probe:
            self._port = probe.getsockname()[1]
        self._outer = self._latest = simulation
        simulation.set_up(self._serve, MethodCall("serve", (), {}))
        environment = mock.patch.dict(os.environ, variables(f"http://{LOOPBACK}:{self._port}"))
        environment.start()
        simulation.on_stop(environment.stop)
        self._program = load()
        self.learned = self._program.learned

    @property
    def name(self) -> str:
        return self._program.name

    def searching(self, conditions: Conditions) -> AbstractContextManager[object]:
        return self._program.searching(conditions)

    async def play(
        self, play: Play, conditions: Conditions, open_workspace: OpenWorkspace
    ) -> Observation:
        try:
            with _time_limit():
                return await self._program.play(play, conditions, open_workspace)
        except _OutOfTime:
            return Observation(
                scenario=play.scenario,
                played=play.scenario.actions,
                record=replace(self._latest.provider.record(), calls=()),
                unjudgeable=f"still going after {CALL_LIMIT} s",
            )

    def _serve(self, simulation: Simulation) -> None:
        if simulation is not self._outer:
            server = Server(simulation.provider, port=self._port).__enter__()
            simulation.on_stop(server.__exit__)
            self._latest = simulation


@contextmanager
def _time_limit() -> Iterator[None]:
    def stop(*_: object) -> None:
        raise _OutOfTime

    earlier = signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, CALL_LIMIT)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
