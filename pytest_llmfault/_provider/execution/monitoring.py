"""Observes the interpreter with `sys.monitoring`, which came with Python 3.12."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from pytest_llmfault._provider.execution.listeners import Backend, ExecutionListener, FrameExit

_monitoring: Any = vars(sys)["monitoring"]
_events = _monitoring.events
# Python sets the other ids aside for debuggers, coverage, profilers and optimizers.
_UNRESERVED_TOOLS = (4, 3)


class NoFreeTool(Exception):
    """Other tools hold every id that we may use."""


class MonitoringBackend(Backend):
    """No callback returns `DISABLE`, since the only way to undo that affects every other tool."""

    def __init__(self) -> None:
        super().__init__()
        free = [tool for tool in _UNRESERVED_TOOLS if _monitoring.get_tool(tool) is None]
        if not free:
            raise NoFreeTool
        self._tool = free[0]
        # By id, since equal code objects are still instrumented one by one.
        self._local_events: dict[int, tuple[CodeType, int]] = {}
        self._callbacks: dict[int, Callable[..., None]] = {
            _events.PY_START: self._on_entry,
            _events.PY_RESUME: self._on_entry,
            _events.PY_THROW: self._on_entry,
            _events.RAISE: self._on_exception,
            _events.LINE: self._on_line,
            _events.PY_RETURN: self._on_exit("returned"),
            _events.PY_YIELD: self._on_exit("yielded"),
            _events.PY_UNWIND: self._on_exit("raised"),
        }
        _monitoring.use_tool_id(self._tool, "pytest-llmfault")
        for event, callback in self._callbacks.items():
            _monitoring.register_callback(self._tool, event, callback)

    def set_listeners(self, listeners: tuple[ExecutionListener, ...]) -> None:
        super().set_listeners(listeners)
        events = _events.RAISE | _events.PY_UNWIND if listeners else 0
        for listener in listeners:
            if listener.starts is None:
                events |= _events.PY_START | _events.PY_RESUME | _events.PY_THROW
            for code in listener.starts or ():
                self._add_local_events(code, _events.PY_START)
        _monitoring.set_events(self._tool, events)

    def join_thread(self) -> None:
        """Monitoring covers every thread already."""

    def spare_thread(self) -> None:
        """Monitoring does not slow down the code that nobody follows."""

    def follow(self, frame: FrameType, *, lines: bool) -> None:
        events = _events.PY_RETURN | _events.PY_YIELD
        self._add_local_events(frame.f_code, events | _events.LINE if lines else events)

    def unfollow_lines(self, frame: FrameType) -> None:
        code = frame.f_code
        if id(code) in self._local_events and self.listeners:
            events = self._local_events[id(code)][1] & ~_events.LINE
            self._local_events[id(code)] = code, events
            _monitoring.set_local_events(self._tool, code, events)

    def close(self) -> None:
        for code, _ in list(self._local_events.values()):
            _monitoring.set_local_events(self._tool, code, 0)
        for event in self._callbacks:
            _monitoring.register_callback(self._tool, event, None)
        _monitoring.free_tool_id(self._tool)

    def _add_local_events(self, code: CodeType, events: int) -> None:
        _, before = self._local_events.get(id(code), (code, 0))
        # A thread may still be in a callback when the last listener has gone, and the id with it.
        if events & ~before and self.listeners:
            self._local_events[id(code)] = code, before | events
            _monitoring.set_local_events(self._tool, code, before | events)

    def _on_entry(self, code: CodeType, offset: int, thrown: object = None) -> None:
        # This may run for each call in the process, so it looks for no frame that nobody wants.
        if self.interested.get(code.co_filename, True):
            self.report_entry(sys._getframe(1))

    def _on_exception(self, code: CodeType, offset: int, error: BaseException) -> None:
        if self.interested.get(code.co_filename, True):
            self.report_exception(sys._getframe(1), error)

    def _on_line(self, code: CodeType, line: int) -> None:
        self.report_line(sys._getframe(1))

    def _on_exit(self, how: FrameExit) -> Callable[..., None]:
        def on_exit(code: CodeType, offset: int, value: Any) -> None:
            if self.interested.get(code.co_filename, True):
                self.report_exit(sys._getframe(1), how, None if how == "raised" else value)

        return on_exit
