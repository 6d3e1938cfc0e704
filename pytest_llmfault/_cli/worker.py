"""Runs the user's application in a separate process, whose changes to files are undone."""

import os
import signal
from collections.abc import Callable, Sequence
from typing import TypeVar

from pytest_llmfault._cli.console import InternalError, UsageError
from pytest_llmfault._simulation.forking.children import ChildLost, Children
from pytest_llmfault._simulation.forking.messages import message_from, result_of
from pytest_llmfault._workspace import Workspace, leave_network, use_overlay

T = TypeVar("T")


def in_worker(work: Callable[[], T], allowed_hosts: Sequence[str]) -> T:
    """Returns what `work` returns, which must be plain data, once the files are as they were."""
    if not hasattr(os, "fork"):
        with Workspace():
            return work()
    try:
        children = Children(1, kills_slow=False)
        message = children.run(lambda: message_from(lambda: _confined(work, allowed_hosts)))
    except ChildLost as lost:
        how, stacks = lost.args
        raise UsageError(f"The process that ran the application {how}.\n{stacks}".strip()) from None
    try:
        result: T = result_of(message)
    except (UsageError, OSError):
        raise
    except Exception as error:
        raise InternalError(str(error.__cause__ or error).strip()) from None
    return result


def _confined(work: Callable[[], T], allowed_hosts: Sequence[str]) -> T:
    try:
        use_overlay(sockets=[host for host in allowed_hosts if os.path.isabs(host)])
        if not allowed_hosts:
            leave_network()  # This also stops native code and subprocesses, which we cannot see.
        return work()
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
