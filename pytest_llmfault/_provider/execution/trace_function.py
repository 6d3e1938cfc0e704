"""Observes the interpreter with `sys.settrace`, without evicting coverage.py or a debugger.

A thread has one trace function, which hears of calls, and a frame has one, which hears of the rest.
Ours take the place of both, and pass each event on to the function that they displaced.
"""

import bdb
import dis
import sys
import threading
from collections.abc import Callable, Collection, Mapping
from types import CodeType, FrameType
from typing import Any

from pytest_llmfault._provider.execution.listeners import Backend, ExecutionListener, FrameExit

_TraceFunction = Callable[..., Any]

_RETURNS = {code for name, code in dis.opmap.items() if name in ("RETURN_VALUE", "RETURN_CONST")}
_PAUSES = {dis.opmap["YIELD_VALUE"], dis.opmap["RESUME"]}
_DEBUGGER_FILE = bdb.Bdb.set_trace.__code__.co_filename


class TraceFunctionBackend(Backend):
    def __init__(self) -> None:
        super().__init__()
        self.is_closed = False
        self.may_go_deaf_in: Mapping[str, Collection[CodeType]] = {}
        self.unwanted_modules: set[str] = set()  # their files
        self._threads = threading.local()
        self._displaced_for_new_threads = threading.gettrace()
        threading.settrace(self._on_new_thread)

    def join_thread(self) -> None:
        tracer = getattr(self._threads, "tracer", None)
        if tracer and tracer.is_deaf and sys.gettrace() is None:
            tracer.is_deaf = False
            self._follow_stack()
            sys.settrace(tracer.on_call)
        elif tracer is None or sys.gettrace() is not tracer.on_call:
            tracer = self._threads.tracer = _ThreadTracer(self, sys.gettrace())
            self._follow_stack()
            sys.settrace(tracer.on_call)

    def spare_thread(self) -> None:
        tracer = getattr(self._threads, "tracer", None)
        is_ours_alone = tracer and tracer.displaced is None and len(self.listeners) == 1
        if tracer and is_ours_alone and sys.gettrace() is tracer.on_call:
            tracer.go_deaf()

    def _follow_stack(self) -> None:
        """It is called before the trace function is installed, which would slow it down."""
        for frame in _stack():
            if frame.f_globals.get("__file__") in self.unwanted_modules:
                continue
            if frame.f_code.co_exceptiontable and self.listeners_of(frame):
                self.follow(frame, lines=False)

    def set_listeners(self, listeners: tuple[ExecutionListener, ...]) -> None:
        super().set_listeners(listeners)
        self.may_go_deaf_in = listeners[0].may_go_deaf_in if len(listeners) == 1 else {}
        shared = listeners[0].unwanted_modules if len(listeners) == 1 else None
        self.unwanted_modules = set() if shared is None else shared
        self.unwanted_modules.difference_update(self.may_go_deaf_in)

    def follow(self, frame: FrameType, *, lines: bool) -> None:
        thread = getattr(self._threads, "tracer", None)
        if thread is None:
            return
        tracer = frame.f_trace
        if not isinstance(tracer, _FrameTracer) or tracer.thread is not thread:
            tracer = frame.f_trace = _FrameTracer(thread, frame)
        tracer.reports_lines = tracer.reports_lines or lines
        # Lines are slow, so they are off while nobody needs them.
        others_may = thread.displaced is not None or thread.is_deaf
        frame.f_trace_lines = tracer.reports_lines or (others_may and tracer.passes_lines_on)

    def unfollow_lines(self, frame: FrameType) -> None:
        if isinstance(frame.f_trace, _FrameTracer):
            frame.f_trace.reports_lines = False
            self.follow(frame, lines=False)

    def close(self) -> None:
        """Each other thread puts its trace function back at its next call."""
        self.is_closed = True
        if threading.gettrace() == self._on_new_thread:
            threading.settrace(self._displaced_for_new_threads)
        if tracer := getattr(self._threads, "tracer", None):
            tracer.uninstall()

    def _on_new_thread(self, frame: FrameType, event: str, arg: Any) -> Any:
        tracer = self._threads.tracer = _ThreadTracer(self, self._displaced_for_new_threads)
        sys.settrace(tracer.on_call)
        return tracer.on_call(frame, event, arg)


class _ThreadTracer:
    def __init__(self, backend: TraceFunctionBackend, displaced: _TraceFunction | None) -> None:
        self.backend = backend
        self.displaced = displaced
        self.is_deaf = False

        # This runs for each call on the thread, so it is a closure that does little. It goes by the
        # module's file, because reading `f_code` raises an audit event, which costs far more.
        def on_call(frame: FrameType, event: str, arg: Any) -> Any:
            if frame.f_globals.get("__file__") in backend.unwanted_modules and not self.displaced:
                return None
            return self._enter(frame)

        self.on_call = on_call

    def pass_on(self, function: _TraceFunction, frame: FrameType, event: str, arg: Any) -> Any:
        """Calls another tool's function, which may install itself, a successor or nothing."""
        was_installed = sys.gettrace() is self.on_call
        result = function(frame, event, arg)
        if was_installed and sys.gettrace() is not self.on_call:
            self.displaced = sys.gettrace()
            sys.settrace(self.on_call)
        return result

    def uninstall(self) -> None:
        # Python removes a trace function that raises, as ours does if the stack overflows.
        if sys.gettrace() in (self.on_call, None):
            sys.settrace(self.displaced)
        _release_stack()

    def _go_deaf_at(self, frame: FrameType) -> None:
        code = frame.f_code
        is_starting = code.co_code[frame.f_lasti + 1] == 0  # as opposed to resuming
        if is_starting and code in self.backend.may_go_deaf_in.get(code.co_filename, ()):
            self.go_deaf()

    def go_deaf(self) -> None:
        self.is_deaf = True
        sys.settrace(None)
        # A debugger may start before we are back, and will expect to hear of lines.
        for caller in _stack():
            if isinstance(caller.f_trace, _FrameTracer):
                caller.f_trace_lines = True

    def _enter(self, frame: FrameType) -> Any:
        backend, code = self.backend, frame.f_code
        file = code.co_filename
        resumed = frame.f_trace if isinstance(frame.f_trace, _FrameTracer) else None
        if resumed:
            resumed.release(frame)
        if self.displaced:
            frame.f_trace = self.pass_on(self.displaced, frame, "call", None) or frame.f_trace
        if backend.is_closed:
            self.uninstall()
        elif file == _DEBUGGER_FILE:
            # `breakpoint()` is about to take these frames over, and will expect to hear of lines.
            if code.co_name == "set_trace":
                _release_stack()
        elif listeners := backend.listeners_for(file):
            has_handlers = code.co_exceptiontable and any(
                listener.wants_exceptions(file) for listener in listeners
            )
            if resumed or has_handlers:
                backend.follow(frame, lines=resumed is not None and resumed.reports_lines)
            backend.report_entry(frame)
        elif file in backend.may_go_deaf_in:
            if not self.displaced:
                self._go_deaf_at(frame)
        elif (module := frame.f_globals.get("__file__")) and not backend.listeners_for(module):
            backend.unwanted_modules.add(module)
        return frame.f_trace


class _FrameTracer:
    __slots__ = ("displaced", "passes_lines_on", "raised_at", "reports_lines", "thread")

    def __init__(self, thread: _ThreadTracer, frame: FrameType) -> None:
        if isinstance(frame.f_trace, _FrameTracer):
            frame.f_trace.release(frame)
        self.thread = thread
        self.displaced: _TraceFunction | None = frame.f_trace
        self.passes_lines_on = frame.f_trace_lines
        self.reports_lines = False
        self.raised_at: int | None = None  # the instruction that last met an exception
        if isinstance(getattr(thread.displaced, "__self__", None), bdb.Bdb):
            # To step out to a caller, pdb gives that frame its function, but only if it has none.
            self.displaced = self.displaced or thread.displaced

    def release(self, frame: FrameType) -> None:
        frame.f_trace, frame.f_trace_lines = self.displaced, self.passes_lines_on

    def __call__(self, frame: FrameType, event: str, arg: Any) -> Any:
        backend = self.thread.backend
        if event == "line" and self.reports_lines:
            backend.report_line(frame)
        elif event == "exception":
            # An `await` or a loop that ends well is reported with one of these too.
            if not issubclass(arg[0], StopIteration | StopAsyncIteration):
                self.raised_at = frame.f_lasti
            backend.report_exception(frame, arg[1])
        elif event == "return":
            backend.report_exit(frame, self._exit(frame, arg), arg)
            frame.f_trace_lines = self.passes_lines_on  # A debugger may be there when it resumes.
        if self.displaced and self.thread.displaced and (event != "line" or self.passes_lines_on):
            successor = self.thread.pass_on(self.displaced, frame, event, arg)
            self.displaced = successor if successor not in (None, self) else self.displaced
        return self

    def _exit(self, frame: FrameType, value: Any) -> FrameExit:
        """Python reports a return, a yield, an await and an exception with one event."""
        instruction = frame.f_code.co_code[frame.f_lasti]
        if instruction in _RETURNS:
            return "returned"
        if instruction in _PAUSES and (value is not None or frame.f_lasti != self.raised_at):
            return "yielded"
        return "raised"


def _stack() -> list[FrameType]:
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _release_stack() -> None:
    for frame in _stack():
        if isinstance(frame.f_trace, _FrameTracer):
            frame.f_trace.release(frame)
