"""Starts forked processes, gathers what they send back, and leaves none behind."""

import faulthandler
import gc
import mmap
import os
import select
import signal
import struct
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import NoReturn

from pytest_llmfault._clock import real_monotonic, real_sleep
from pytest_llmfault._workspace import Workspace, every_file_object, flush, uninterrupted

__tracebackhide__ = True

# A child is killed after so many real seconds, or many times the longest that one has needed.
# The clock's watchdog ends the stalls that it understands well before that.
PATIENCE = 30.0
_TIMES_LONGEST = 10
# The first children may have to import the application and all of its libraries.
_FIRST_PATIENCE_FACTOR = 2
NAP = 0.1  # real seconds between two looks at children that send nothing
_LENGTH_BYTES = 8
_TEARDOWN_TIME = 10.0  # real seconds that an interrupted child has, before it is killed


# In a child: memory that it shares with its parent, which holds the time of its last sign of life.
_heartbeats: list[mmap.mmap] = []
_TIME = struct.Struct("d")


def show_sign_of_life() -> None:
    """A child that does many pieces of work calls this between them, so as not to be killed."""
    for heartbeat in _heartbeats:
        _TIME.pack_into(heartbeat, 0, real_monotonic())


class ChildLost(Exception):
    """A child died or hung. Its arguments say how it ended, and where its threads were."""


class _Child:
    """A forked process. Its changes to files are undone when it ends."""

    def __init__(self, work: Callable[[], bytes], siblings: Iterable["_Child"]) -> None:
        self.received = bytearray()
        self._heartbeat = mmap.mmap(-1, _TIME.size)
        _TIME.pack_into(self._heartbeat, 0, real_monotonic())
        self.workspace = Workspace()
        self._exit_code: int | None = None
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115
        self.results, results = os.pipe()
        lifeline, self._lifeline = os.pipe()
        self.workspace.begin(for_fork=True)
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                self._pid = os.fork()  # The caller has looked at the threads that Python warns of.
        except OSError:
            self.workspace.end()
            raise
        if self._pid == 0:
            for each in (self, *siblings):
                each._close_pipes()
            _heartbeats.append(self._heartbeat)
            _live(work, self.workspace, results, lifeline, self._stacks.fileno())
        os.close(results)
        os.close(lifeline)
        with suppress(OSError):  # The child does this too, and may have ended already.
            os.setpgid(self._pid, self._pid)

    @property
    def result(self) -> bytes | None:
        """The length comes first, since a process that the child started may keep the pipe open."""
        size = int.from_bytes(self.received[:_LENGTH_BYTES])
        is_whole = len(self.received) == _LENGTH_BYTES + size
        return bytes(self.received[_LENGTH_BYTES:]) if is_whole else None

    @property
    def silent_for(self) -> float:
        """The real seconds since it began, or last showed a sign of life."""
        return float(real_monotonic() - _TIME.unpack_from(self._heartbeat)[0])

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
        self._close_pipes()
        self._reap(0)
        self.workspace.end()
        assert self._exit_code is not None
        with self._stacks:
            self._stacks.seek(0)
            return self._exit_code, self._stacks.read().decode(errors="replace")

    def _close_pipes(self) -> None:
        os.close(self.results)
        os.close(self._lifeline)


def _live(
    work: Callable[[], bytes], workspace: Workspace, results: int, lifeline: int, stacks: int
) -> NoReturn:
    """The child's whole life. It must never return into the code that its parent runs."""
    try:
        import fcntl

        os.setpgid(0, 0)
        # However the parent ends, the pipe closes, and the kernel's SIGIO ends the whole group.
        signal.signal(signal.SIGIO, signal.SIG_DFL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGINT, signal.default_int_handler)
    except ValueError:
        pass  # Only the main thread may set signals, and a fork of another has no handler to fear.
    try:
        # Newer threads would come before the one that crashed, and one that has not yet run ends
        # the whole dump.
        faulthandler.enable(stacks, all_threads=False)
        faulthandler.register(signal.SIGUSR2, stacks)
        gc.freeze()  # A collection would otherwise copy every page that the parent has.
        workspace.enter_in_fork()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        data = work()
        flush([sys.stdout, sys.stderr])
        with open(results, "wb") as pipe:
            pipe.write(len(data).to_bytes(_LENGTH_BYTES) + data)
    except BaseException:
        os.write(stacks, traceback.format_exc().encode(errors="replace"))
    finally:
        os._exit(1)


class Children:
    """Up to `most` children at work. Each is known by a key, until its result is taken."""

    def __init__(self, most: int, *, kills_slow: bool = True) -> None:
        self._kills_slow = kills_slow
        self._most = most
        self._working: dict[Hashable, _Child] = {}
        self._ended: dict[Hashable, bytes | ChildLost] = {}
        self._longest = 0.0
        self._files = every_file_object()
        self.changed_files: set[str] = set()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._working or key in self._ended

    @property
    def has_room(self) -> bool:
        return len(self._working) < self._most

    def start(self, key: Hashable, work: Callable[[], bytes]) -> None:
        flush(self._files)  # Each fork would otherwise write what is in their buffers again.
        # An interrupt must not strike the child while it still runs its parent's code.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            with uninterrupted():
                self._working[key] = _Child(work, self._working.values())
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def run(self, work: Callable[[], bytes]) -> bytes:
        """Does `work` in a child, and waits for it. No child is left at work afterwards."""
        try:
            self.start(work, work)
            while (data := self.take(work)) is None:
                self.gather(NAP)
            return data
        finally:
            self.forget()

    def take(self, key: Hashable) -> bytes | None:
        """None while the child is at work."""
        ending = self._ended.pop(key, None)
        if isinstance(ending, ChildLost):
            raise ending
        return ending

    def gather(self, seconds: float) -> None:
        """Reads what the children have sent, and waits so long if that is nothing."""
        poll = select.poll()
        for child in self._working.values():
            poll.register(child.results, select.POLLIN)
        ready = dict(poll.poll(seconds * 1000))
        for key, child in list(self._working.items()):
            data = os.read(child.results, 1 << 20) if child.results in ready else None
            child.received += data or b""
            with uninterrupted():
                if ending := self._ending(child, data):
                    self._ended[key] = ending
                    del self._working[key]
            if ending and self._most > 1 and child.workspace.changed & self.changed_files:
                # Children that change the same file would see each other's changes.
                self._most = 1
                self.forget()
                return
            self.changed_files |= child.workspace.changed

    def _ending(self, child: _Child, data: bytes | None) -> bytes | ChildLost | None:
        age = child.silent_for
        if (result := child.result) is not None:
            self._longest = max(self._longest, age)
            child.end()
            return result
        if data:
            return None
        if (child.has_exited() and not select.select([child.results], [], [], 0)[0]) or data == b"":
            code, stacks = child.end()
            how = f"with the exit code {code}" if code >= 0 else f"of {signal.Signals(-code).name}"
            return ChildLost(f"died {how}", stacks)
        limit = max(PATIENCE, _TIMES_LONGEST * self._longest)
        if self._kills_slow and age > (limit if self._longest else _FIRST_PATIENCE_FACTOR * limit):
            child.dump_stacks()
            return ChildLost(f"hung, and was killed after {age:.0f} real seconds", child.end()[1])
        return None

    def forget(self) -> None:
        """Ends the children whose results nobody will take, and lets their teardowns run first."""
        try:
            for child in self._working.values():
                child.interrupt()
            deadline = real_monotonic() + _TEARDOWN_TIME
            for child in self._working.values():
                # A child that has begun to send its result has finished its work.
                while not (child.received or select.select([child.results], [], [], 0)[0]):
                    if child.has_exited() or real_monotonic() > deadline:
                        break
                    real_sleep(0.002)
        finally:
            with uninterrupted():
                while self._working:
                    self._working.popitem()[1].end()
                self._ended.clear()
