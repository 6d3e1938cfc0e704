"""Starts forked processes, exchanges messages with them, and leaves none behind."""

import faulthandler
import gc
import os
import select
import signal
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NoReturn

from pytest_llmfault._clock import real_monotonic, real_sleep
from pytest_llmfault._workspace import (
    SIGNALS,
    Interrupts,
    Workspace,
    every_file_object,
    flush,
    uninterrupted,
)

__tracebackhide__ = True

# A child is killed after so many real seconds, or many times the longest that one has needed.
# The clock's watchdog ends the stalls that it understands well before that.
PATIENCE = 30.0
_TIMES_LONGEST = 10
# The first children may have to import the application and all of its libraries.
_FIRST_PATIENCE_FACTOR = 2
NAP = 0.1  # real seconds between two looks at children that send nothing
_LENGTH_BYTES = 8
_PIPE_SIZE = 1 << 20
_TEARDOWN_TIME = 10.0  # real seconds that an interrupted child has, before it is killed

# What a child does. It gives one answer unasked, and then one for each request that it reads.
Work = Callable[[Iterator[bytes]], Iterable[bytes]]

_living: set["Child"] = set()  # the children of this process, whose pipes a new one must close


class ChildLost(Exception):
    """A child died or hung. Its arguments say how it ended, and where its threads were."""


class Child:
    """A forked process. Its changes to files are undone when it ends."""

    def __init__(self, work: Work) -> None:
        self.busy_since: float | None = real_monotonic()  # None while it owes no answer
        self.received = bytearray()
        self.workspace = Workspace()
        self._exit_code: int | None = None
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115
        self.answers, answers = os.pipe()
        requests, self._requests = os.pipe()
        lifeline, self._lifeline = os.pipe()
        self.workspace.begin(for_fork=True)
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                self._pid = os.fork()  # The caller has looked at the threads that Python warns of.
        except OSError:
            self.workspace.end()
            raise
        _living.add(self)
        if self._pid == 0:
            while _living:
                _living.pop()._close_pipes()
            _live(work, self.workspace, requests, answers, lifeline, self._stacks.fileno())
        for descriptor in requests, answers, lifeline:
            os.close(descriptor)
        with suppress(OSError):  # The child does this too, and may have ended already.
            os.setpgid(self._pid, self._pid)

    def ask(self, request: bytes) -> None:
        self.busy_since = real_monotonic()
        with suppress(BrokenPipeError):  # Waiting for its answer will show how it died.
            _send(self._requests, request)

    def take_answer(self) -> bytes | None:
        """None until all of it has come."""
        size = int.from_bytes(self.received[:_LENGTH_BYTES])
        if len(self.received) != _LENGTH_BYTES + size:
            return None
        answer = bytes(self.received[_LENGTH_BYTES:])
        self.received, self.busy_since = bytearray(), None
        return answer

    def has_sent(self) -> bool:
        """Whether there is something to read from it."""
        poll = select.poll()
        poll.register(self.answers, select.POLLIN)
        return bool(poll.poll(0))

    def has_exited(self) -> bool:
        self._reap(os.WNOHANG)
        return self._exit_code is not None

    def _reap(self, options: int) -> None:
        with uninterrupted():
            if self._exit_code is None:
                pid, status = os.waitpid(self._pid, options)
                self._exit_code = os.waitstatus_to_exitcode(status) if pid else None

    def interrupt(self) -> None:
        """Passes on a Ctrl-C, which reaches only the process group that has the terminal."""
        self._signal_group(signal.SIGINT)

    def _signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, number)

    def dump_stacks(self) -> None:
        os.kill(self._pid, signal.SIGUSR2)
        select.select([], [], [], 0.5)

    def end(self) -> tuple[int, str]:
        """Kills it and all that it started. Returns its exit code, and the stacks that it wrote."""
        self._signal_group(signal.SIGKILL)
        _living.remove(self)
        self._close_pipes()
        self._reap(0)
        self.workspace.end()
        assert self._exit_code is not None
        with self._stacks:
            self._stacks.seek(0)
            return self._exit_code, self._stacks.read().decode(errors="replace")

    def _close_pipes(self) -> None:
        for descriptor in self.answers, self._requests, self._lifeline:
            os.close(descriptor)


def _send(pipe: int, message: bytes) -> None:
    """The length comes first, since a process that the child started may keep the pipe open."""
    unsent = memoryview(len(message).to_bytes(_LENGTH_BYTES) + message)
    while unsent:
        unsent = unsent[os.write(pipe, unsent) :]


def _read_requests(pipe: int) -> Iterator[bytes]:
    with open(pipe, "rb") as requests:
        while length := requests.read(_LENGTH_BYTES):
            yield requests.read(int.from_bytes(length))


def _live(
    work: Work, workspace: Workspace, requests: int, answers: int, lifeline: int, stacks: int
) -> NoReturn:
    """The child's whole life. It must never return into the code that its parent runs."""
    try:
        import fcntl

        os.setpgid(0, 0)
        if sys.platform == "linux":
            with suppress(OSError):  # A long answer then need not wait for a busy parent.
                fcntl.fcntl(answers, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
        end_with_parent(lifeline)
        Interrupts(raises=1).install()  # If the user insists, the parent kills it.
    except ValueError:
        pass  # Only the main thread may set signals, and a fork of another has no handler to fear.
    try:
        # Newer threads would come before the one that crashed, and one that has not yet run ends
        # the whole dump.
        faulthandler.enable(stacks, all_threads=False)
        faulthandler.register(signal.SIGUSR2, stacks)
        gc.freeze()  # A collection would otherwise copy every page that the parent has.
        workspace.enter_in_fork()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        for answer in work(_read_requests(requests)):
            flush([sys.stdout, sys.stderr])
            _send(answers, answer)
    except BaseException:
        os.write(stacks, traceback.format_exc().encode(errors="replace"))
    finally:
        os._exit(1)


def end_with_parent(lifeline: int) -> None:
    """For the leader of a process group. Only the parent may hold the other end of `lifeline`.

    However the parent ends, the pipe closes, and the kernel's SIGIO ends the whole group.
    """
    import fcntl

    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    signal.set_wakeup_fd(-1)


def _load_per_core() -> float:
    """On a machine with more work than cores, a child needs that many times as long."""
    try:
        return os.getloadavg()[0] / (os.cpu_count() or 1)
    except OSError:
        return 1


class Children:
    """Some children that do work of one kind, so that each should take about as long."""

    def __init__(self, *, kills_slow: bool = True) -> None:
        self._kills_slow = kills_slow
        self._children: list[Child] = []
        self._longest = 0.0
        self._files = every_file_object()

    def start(self, work: Work) -> Child:
        flush(self._files)  # Each fork would otherwise write what is in their buffers again.
        # An interrupt must not strike the child while it still runs its parent's code.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            with uninterrupted():
                self._children.append(child := Child(work))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        return child

    def gather(self, seconds: float) -> dict[Child, bytes | ChildLost]:
        """The answers that have come, and the children that were lost, and so have been ended.

        Waits so long if no child has sent anything.
        """
        busy = [child for child in self._children if child.busy_since is not None]
        poll = select.poll()
        for child in busy:
            poll.register(child.answers, select.POLLIN)
        ready = dict(poll.poll(seconds * 1000))
        outcomes = {child: self._outcome(child, child.answers in ready) for child in busy}
        return {child: outcome for child, outcome in outcomes.items() if outcome is not None}

    def _outcome(self, child: Child, is_ready: bool) -> bytes | ChildLost | None:
        assert child.busy_since is not None
        age = real_monotonic() - child.busy_since
        if is_ready and (data := os.read(child.answers, _PIPE_SIZE)):
            child.received += data
            self._longest = max(self._longest, age)
            return child.take_answer()
        if is_ready or (child.has_exited() and not child.has_sent()):
            code, stacks = self.end(child)
            how = f"with the exit code {code}" if code >= 0 else f"of {signal.Signals(-code).name}"
            return ChildLost(f"died {how}", stacks)
        limit = max(PATIENCE, _TIMES_LONGEST * self._longest)
        if not self._longest:
            limit *= _FIRST_PATIENCE_FACTOR
        if self._kills_slow and age > limit and age > limit * _load_per_core():
            child.dump_stacks()
            how = f"hung, and was killed after {age:.0f} real seconds"
            return ChildLost(how, self.end(child)[1])
        return None

    def end(self, child: Child) -> tuple[int, str]:
        with uninterrupted():
            self._children.remove(child)
            return child.end()

    def end_all(self) -> None:
        """Interrupts those that are at work, and lets their teardowns run first."""
        try:
            busy = [child for child in self._children if child.busy_since is not None]
            for child in busy:
                child.interrupt()
            deadline = real_monotonic() + _TEARDOWN_TIME
            for child in busy:
                # A child that has begun to send its answer has finished its work.
                while not (child.received or child.has_sent()):
                    if child.has_exited() or real_monotonic() > deadline:
                        break
                    real_sleep(0.002)
        finally:
            self.kill_all()

    def kill_all(self) -> None:
        with uninterrupted():
            while self._children:
                self._children.pop().end()
