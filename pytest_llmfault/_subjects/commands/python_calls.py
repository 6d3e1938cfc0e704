"""One call of a Python command. A fork runs it in the simulation, and sends back what it did."""

import functools
import gc
import os
import random
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, NoReturn

from pytest_llmfault._clock import Patches, real_monotonic
from pytest_llmfault._model.code import Raised
from pytest_llmfault._model.commands import name_of_status
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._provider import Provider
from pytest_llmfault._provider.exceptions import as_raised
from pytest_llmfault._provider.leaving import current_leaving
from pytest_llmfault._safety import secrets
from pytest_llmfault._simulation.forking import slow_loads, threads, warming
from pytest_llmfault._simulation.forking.messages import message_from, result_of
from pytest_llmfault._simulation.forking.shared_state import SharedState, kept_for_the_process
from pytest_llmfault._subjects.commands import interpreter, preloading, streams
from pytest_llmfault._subjects.commands.command_lines import PythonLine
from pytest_llmfault._subjects.commands.processes import LeaveReport, run_in_process
from pytest_llmfault._subjects.commands.results import ProcessEnding
from pytest_llmfault._subjects.served import OutOfTime
from pytest_llmfault._workspace import CommandFiles, Workspace, WrittenFiles, hearing_every_event

__tracebackhide__ = True

_REAL_SECONDS = 120  # A call that takes longer is in a loop or a wait that the clock cannot see.
_MOST_READS_AT_THE_END = 1000  # A program that reads on after so many ends of input will not stop.

_Wanted = Literal["", "input", "terminal"]


class _Report(NamedTuple):
    state: bytes
    errors: list[bytes]  # ours, each as a message that raises it
    now: float
    raised: Raised | None
    wanted: _Wanted
    files: dict[str, str]
    first_uses: warming.FirstUses


def call(
    provider: Provider, line: PythonLine, stdin: str | None, files: CommandFiles
) -> ProcessEnding:
    is_first = not provider.journal.attempts
    process, deadline = _Process(provider, line, files), real_monotonic() + _REAL_SECONDS
    try:
        with provider.clock.real_work():
            finished = run_in_process(
                process.live, stdin or "", lambda: real_monotonic() > deadline
            )
    except OutOfTime:
        provider.refuse(f"The command was still at work after {_REAL_SECONDS} real seconds.")
    report: _Report | None = finished.report
    if report is None:
        provider.refuse(
            f"The command's process died of {name_of_status(finished.status)}, before it could "
            "say which requests it had sent."
        )
    process.state.load(report.state)
    for message in report.errors:
        try:
            result_of(message)
        except BaseException as error:
            provider.note_error(error)
    provider.clock.advance(max(report.now - provider.clock.now, 0))
    warming.used_by_forks.append(report.first_uses)
    attempts = provider.journal.attempts
    is_healthy = is_first and not any(attempt.fault for attempt in attempts)
    if report.wanted and is_healthy and (finished.status or not attempts):
        provider.refuse(_advice_for(report.wanted, stdin))
    return ProcessEnding(finished, report.files, report.raised)


def _advice_for(wanted: _Wanted, stdin: str | None) -> str:
    option = "--stdin TEXT (stdin= in apps.command)"
    if wanted == "terminal":
        return (
            "The command asked for a terminal, and it has none. Use its own options for running "
            f"unattended, set what it asks for with --env, or give it input with {option}."
        )
    if stdin is None:
        return f"The command waited for input, and has none. Give it some with {option}."
    return (
        f"The command waited for more input than it was given. Add to {option} the further lines "
        "that it asks for, and the one that ends it."
    )


class _Process:
    """The parent makes this object, and the fork calls `live`."""

    def __init__(self, provider: Provider, line: PythonLine, files: CommandFiles) -> None:
        self._provider, self._line, self._files = provider, line, files
        self.state = SharedState([provider, secrets.sent, *kept_for_the_process])
        self._earlier_errors = len(provider.errors)
        self._seed = random.getrandbits(64)
        self._thread_pools = threads.executors_with_threads()
        self._stale_modules = interpreter.users_modules(provider.sources.owners)
        self._wanted: _Wanted = ""
        self._reads_at_the_end = 0

    def live(self, leave_report: LeaveReport) -> int:
        gc.freeze()  # A collection would otherwise copy every page that the parent has.
        self._leave_report, self._pid = leave_report, os.getpid()
        self._files.enter_in_fork()
        self._provider.clock.continue_in_fork()
        self._start_interpreter()
        self._loaded = warming.Loaded()
        with WrittenFiles(is_new_process=True) as self._written, hearing_every_event(self._hear):
            patches = Patches()
            self._watch_for_sudden_ends(patches)
            slow_loads.reuse_parsed_texts(patches)
            self._plan_interrupt()
            status, error = interpreter.run(self._line)
            patches.undo()
            raised = None if error is None else as_raised(error, self._provider.sources)
            if isinstance(error, EOFError):  # as from prompt_toolkit, which reads by itself
                self._wanted = self._wanted or "input"
            if raised:
                raised.release()
            del error
            if status != -signal.SIGKILL:
                interpreter.finalize()
            self._report(raised)
        return status

    def _start_interpreter(self) -> None:
        line = self._line
        for pool in self._thread_pools:
            threads.revive(pool)
        random.seed(self._seed)
        streams.use_standard_streams(
            is_unbuffered=line.has_option("-u") or bool(os.getenv("PYTHONUNBUFFERED")),
            on_end_of_input=self._note_end_of_input,
        )
        for name in self._stale_modules:
            sys.modules.pop(name, None)
        sys.path = interpreter.path_for(line)
        interpreter.start(line)
        preloading.use_preloaded(line)

    def _plan_interrupt(self) -> None:
        """A command's caller leaves by pressing Ctrl-C."""
        if (leaving := current_leaving.get()) is None:
            return
        main = threading.get_ident()

        def press_control_c() -> None:
            leaving.leave("cancelled")
            signal.pthread_kill(main, signal.SIGINT)

        current_leaving.set(None)  # An ASGI application that the command calls stays connected.
        self._provider.clock.interrupt_after(max(leaving.remaining, 0), press_control_c)

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[0] in ("/dev/tty", b"/dev/tty"):
            self._wanted = "terminal"
        elif event == "os.exec":
            self._report()

    def _note_end_of_input(self) -> None:
        self._wanted = self._wanted or "input"
        self._reads_at_the_end += 1
        if self._reads_at_the_end > _MOST_READS_AT_THE_END:
            self._provider.note_error(HarnessError(_advice_for(self._wanted, "")))
            os._exit(1)

    def _watch_for_sudden_ends(self, patches: Patches) -> None:
        """The report must be left before anything that may end the process at once."""
        own = self._pid, -self._pid, 0

        def reporting_first(original: Callable[..., Any], applies: Callable[..., bool]) -> Any:
            def call(*args: Any, **kwargs: Any) -> Any:
                if not applies(*args):
                    return original(*args, **kwargs)
                self._report()
                try:
                    return original(*args, **kwargs)
                finally:
                    self._leave_report(None)  # The process has lived on.

            return functools.partial(call)  # Like a built-in, it does not bind to an object.

        for name in ("kill", "killpg"):
            patches.wrap(os, name, lambda f: reporting_first(f, lambda pid, _: pid in own))
        for module, name in (
            (os, "_exit"),
            (os, "abort"),
            (signal, "raise_signal"),
            (signal, "pthread_kill"),
        ):
            patches.wrap(module, name, lambda f: reporting_first(f, lambda *_: True))

    def _report(self, raised: Raised | None = None) -> None:
        if os.getpid() != self._pid:
            return
        provider = self._provider
        try:
            Workspace.innermost().raise_failure()
        except HarnessError as error:
            provider.note_error(error)
        files = self._written.read()
        with provider.lock:
            provider.record().release(())
            provider.invocations.forget()
            errors = provider.errors[self._earlier_errors :]
            del provider.errors[self._earlier_errors :]  # They may not survive plain pickling.
            state = self.state.dump()
            provider.errors += errors
        messages = [message_from(functools.partial(_raise, error)) for error in errors]
        first_uses = self._loaded.new(provider.sources)
        self._leave_report(
            _Report(state, messages, provider.clock.now, raised, self._wanted, files, first_uses)
        )


def _raise(error: BaseException) -> NoReturn:
    raise error
