"""The process of one call: it has pipes for its standard streams, and no terminal."""

import os
import pickle
import select
import signal
import tempfile
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, NoReturn

from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._simulation.forking.children import NAP, end_with_parent
from pytest_llmfault._subjects.served import OutOfTime
from pytest_llmfault._workspace import SIGNALS, uninterrupted

__tracebackhide__ = True

_MOST_OUTPUT = 1 << 22  # bytes of each stream. Of more, the beginning and the end are kept.
_FITS_IN_A_PIPE = 1 << 14
_CHUNK = 1 << 16
_SHORT_NAP = 0.001

# Leaves plain data for the parent, in place of what was left before.
LeaveReport = Callable[[object], None]


class Finished(NamedTuple):
    status: int
    stdout: str
    stderr: str
    report: Any  # None if it left none


class _OurError(NamedTuple):
    traceback: str


def run_in_process(
    work: Callable[[LeaveReport], int], stdin: str, is_overdue: Callable[[], bool]
) -> Finished:
    """Forks, and waits for the exit status that `work` returns. Raises `OutOfTime` if overdue.

    Whatever the process has started is killed when it ends.
    """
    with ExitStack() as exits:

        def pipe() -> tuple[int, int]:
            reading, writing = os.pipe()
            exits.callback(os.close, reading)
            return reading, writing

        report = exits.enter_context(tempfile.TemporaryFile()).fileno()
        (out, childs_out), (err, childs_err), (lifeline, held) = pipe(), pipe(), pipe()
        exits.callback(os.close, held)
        streams = _input_of(stdin), childs_out, childs_err
        # An interrupt must not strike the child while it still runs its parent's code.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                pid = os.fork()  # It needs none of the threads that Python warns of.
            if pid == 0:
                os.close(held)
                _live(work, streams, lifeline, report)
            child = _Child(pid, out, err)
            exits.callback(child.kill)
        finally:
            for descriptor in streams:
                os.close(descriptor)
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        status = child.wait(is_overdue)
        left = os.pread(report, os.fstat(report).st_size, 0)
    if isinstance(message := pickle.loads(left) if left else None, _OurError):
        raise HarnessError(f"The command's process could not be run.\n{message.traceback}")
    return Finished(status, *child.texts(), message)


def _input_of(text: str) -> int:
    """A descriptor that gives the text, and then the end of the file."""
    data = os.fsencode(text)
    if len(data) <= _FITS_IN_A_PIPE:
        reading, writing = os.pipe()
        os.write(writing, data)
        os.close(writing)
        return reading
    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.seek(0)
        return os.dup(file.fileno())


def _live(
    work: Callable[[LeaveReport], int], streams: tuple[int, ...], lifeline: int, report: int
) -> NoReturn:
    """The child's whole life. It must never return into the code that its parent runs."""
    pid, end, status = os.getpid(), os._exit, 1

    def leave_report(data: object) -> None:
        if os.getpid() == pid:  # The program may fork too.
            pickled = pickle.dumps(data, pickle.HIGHEST_PROTOCOL)
            os.ftruncate(report, 0)
            os.pwrite(report, pickled, 0)

    try:
        os.setsid()  # A new session has no terminal, so /dev/tty cannot be opened.
        end_with_parent(lifeline)
        for number, descriptor in enumerate(streams):
            os.dup2(descriptor, number)
            os.close(descriptor)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        status = work(leave_report)
        if status < 0:
            with suppress(OSError):  # SIGKILL has no handler.
                signal.signal(-status, signal.SIG_DFL)
            signal.raise_signal(-status)
    except BaseException:
        leave_report(_OurError(traceback.format_exc()))
    finally:
        end(status)


class _Child:
    def __init__(self, pid: int, out: int, err: int) -> None:
        self._pid = pid
        self._output = {out: bytearray(), err: bytearray()}
        self._open = set(self._output)
        self._status: int | None = None
        self._is_killed = False

    def wait(self, is_overdue: Callable[[], bool]) -> int:
        """A process that it has started may keep the pipes open, so their end is not awaited."""
        while self._status is None:
            self._read(NAP / 10 if self._open else _SHORT_NAP)
            self._reap(os.WNOHANG)
            if self._status is None and is_overdue():
                raise OutOfTime
        self.kill()
        while self._read(0) and not is_overdue():
            pass
        return self._status

    def _read(self, seconds: float) -> bool:
        poll = select.poll()
        for descriptor in self._open:
            poll.register(descriptor, select.POLLIN)
        ready = poll.poll(seconds * 1000)
        for descriptor, _ in ready:
            if not (data := os.read(descriptor, _CHUNK)):
                self._open.remove(descriptor)
            output = self._output[descriptor]
            output += data
            if len(output) > 2 * _MOST_OUTPUT:
                del output[_MOST_OUTPUT // 2 : -_MOST_OUTPUT // 2]
        return bool(ready)

    def _reap(self, options: int) -> None:
        with uninterrupted():
            pid, status = os.waitpid(self._pid, options)
            self._status = os.waitstatus_to_exitcode(status) if pid else None

    def kill(self) -> None:
        with uninterrupted():
            if self._is_killed:
                return
            self._is_killed = True
            if self._status is None:
                os.kill(self._pid, signal.SIGKILL)  # It may have no group of its own yet.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, signal.SIGKILL)
            if self._status is None:
                self._reap(0)

    def texts(self) -> tuple[str, str]:
        out, err = (output.decode(errors="replace") for output in self._output.values())
        return out, err
