"""Runs the user's application in a process of its own, where it can do no harm."""

import os
import pickle
import signal
import traceback
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

from pytest_llmfault._cli.console import InternalError, UsageError
from pytest_llmfault._simulation.forking.children import ChildLost, Children
from pytest_llmfault._workspace import Workspace, leave_network, use_overlay

T = TypeVar("T")


def in_worker(work: Callable[[], T], allowed_hosts: Sequence[str]) -> T:
    """Returns what `work` returns, which must be plain data, once the files are as they were."""
    if not hasattr(os, "fork"):
        with Workspace():
            return work()
    try:
        children = Children(1, kills_slow=False)
        data = children.run(lambda: pickle.dumps(_ending_of(work, allowed_hosts)))
    except ChildLost as lost:
        how, stacks = lost.args
        raise UsageError(f"The process that ran the application {how}.\n{stacks}".strip()) from None
    ending = pickle.loads(data)
    if isinstance(ending, BaseException):
        raise ending
    return cast(T, ending)


def _ending_of(work: Callable[[], object], allowed_hosts: Sequence[str]) -> object:
    try:
        use_overlay(sockets=[host for host in allowed_hosts if os.path.isabs(host)])
        if not allowed_hosts:
            leave_network()  # This also stops native code and subprocesses, which we cannot see.
        return work()
    except (KeyboardInterrupt, UsageError) as error:
        return error
    except OSError as error:
        return OSError(error.errno, error.strerror or str(error), error.filename)
    except Exception:
        return InternalError(traceback.format_exc())
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
