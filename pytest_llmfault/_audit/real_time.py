"""What is different in an audit through the server."""

import os
import socket
from collections.abc import Iterable, Iterator

from pytest_llmfault._analysis.wording import abridged
from pytest_llmfault._explorer.trials import Trial
from pytest_llmfault._subjects import served

BUDGET = 20  # real seconds, unless the user gives others. Scenarios under way may then still end.
WORKERS = 16  # Real waits cost no CPU.
_MOST_NAMED = 8


def reserve_address() -> int:
    """Sets the server's variables, which a module may read as it is imported. Returns the port."""
    from pytest_llmfault._transports.server import LOOPBACK, environment

    with socket.create_server((LOOPBACK, 0)) as probe:
        port: int = probe.getsockname()[1]
    os.environ.update(environment(f"http://{LOOPBACK}:{port}", 1))
    return port


def notes(trials: Iterable[Trial]) -> Iterator[str]:
    yield (
        "It asked through the server, in real time. Not tried: several calls, a caller who leaves, "
        f"a failure to connect, and a Retry-After of over {served.LONGEST_RETRY_AFTER} s."
    )
    stopped = (trial.observation for trial in trials if trial.observation.unjudgeable)
    if kinds := sorted({f.kind for each in stopped for f in each.scenario.faults if f.severity}):
        yield (
            f"Not judged: the calls that were still going {served.CALL_LIMIT} s after "
            f"{', '.join(abridged(kinds, _MOST_NAMED))}. They may have a longer timeout, or none."
        )
