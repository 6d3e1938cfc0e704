"""Runs the user's application in a separate process, whose changes to files are undone.

The first Ctrl-C or SIGTERM reaches that process as one `KeyboardInterrupt`, and it may still return
a result. A second one kills it.
"""

import math
import os
import signal
from collections.abc import Callable, Sequence
from typing import TypeVar

from pytest_llmfault._cli.console import InternalError, UsageError
from pytest_llmfault._clock import real_monotonic
from pytest_llmfault._simulation.forking.children import NAP, ChildLost, Children
from pytest_llmfault._simulation.forking.messages import message_from, result_of
from pytest_llmfault._workspace import SIGNALS, Interrupts, Workspace, leave_network, use_overlay

T = TypeVar("T")

_GRACE = 30.0  # real seconds that an interrupted worker has for its teardown and its result


def in_worker(
    work: Callable[[Interrupts], T], allowed_hosts: Sequence[str], *, needs_network: bool = False
) -> tuple[T, KeyboardInterrupt | None]:
    """Returns what `work` returns, which must be plain data, once the files are as they were.

    Beside it comes the interrupt that cut the work short, if any, for the caller to raise later.
    `work` gets its signal handler, to install again if the application replaces it.
    """
    if not hasattr(os, "fork"):
        interrupts = Interrupts(raises=math.inf)
        with interrupts.handling(*SIGNALS), Workspace():
            return work(interrupts), _first(interrupts)
    interrupts = Interrupts(raises=0)
    with interrupts.handling(*SIGNALS):
        message = _wait_for(lambda: _confined(work, allowed_hosts, needs_network), interrupts)
    try:
        result, interrupt = result_of(message)
    except (ChildLost, KeyboardInterrupt) as error:
        # The worker is told of SIGTERM with SIGINT, and may get that before it is ready for it.
        if interrupt := _first(interrupts):
            raise interrupt from None
        if isinstance(error, KeyboardInterrupt):
            raise
        how, stacks = error.args
        raise UsageError(f"The process that ran the application {how}.\n{stacks}".strip()) from None
    except (UsageError, OSError):
        raise
    except Exception as error:
        raise InternalError(str(error.__cause__ or error).strip()) from None
    return result, _first(interrupts) or interrupt


def _wait_for(work: Callable[[], object], interrupts: Interrupts) -> bytes | ChildLost:
    children, deadline = Children(kills_slow=False), math.inf
    try:
        child = children.start(lambda requests: [message_from(work)])
        while (answer := children.gather(NAP).get(child)) is None:
            if interrupts.received and deadline == math.inf:
                child.interrupt()
                deadline = real_monotonic() + _GRACE
            if len(interrupts.received) > 1 or real_monotonic() > deadline:
                raise interrupts.received[0]
        return answer
    finally:
        children.kill_all()


def _confined(
    work: Callable[[Interrupts], T], allowed_hosts: Sequence[str], needs_network: bool
) -> tuple[T, KeyboardInterrupt | None]:
    interrupts = Interrupts(raises=1)
    interrupts.install()
    try:
        use_overlay(sockets=[host for host in allowed_hosts if os.path.isabs(host)])
        if not allowed_hosts and not needs_network:
            leave_network()  # This also stops native code and subprocesses, which we cannot see.
        return work(interrupts), _first(interrupts)
    finally:
        for number in SIGNALS:
            signal.signal(number, signal.SIG_IGN)


def _first(interrupts: Interrupts) -> KeyboardInterrupt | None:
    return interrupts.received[0] if interrupts.received else None
