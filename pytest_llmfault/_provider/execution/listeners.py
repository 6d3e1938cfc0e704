"""The events that a listener hears, and what each way of observing the interpreter provides."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from types import CodeType, FrameType
from typing import Any, Literal

FrameExit = Literal["returned", "yielded", "raised"]  # An `await` that has to wait yields.


class ExecutionListener:
    """Its methods run on the application's threads, in the middle of the application's code.

    They must not block, and must not keep a frame or an exception longer than the application does.
    They also hear of frames that only another listener asked for, and must ignore those.
    """

    # The functions whose starts it hears of. None stands for all in the files that it wants.
    starts: Collection[CodeType] | None = None

    # A trace function halves the speed of all code. If nobody else needs ours, a thread goes deaf
    # when it calls one of these functions, until `listen` is called on it again. They are by file.
    may_go_deaf_in: Mapping[str, Collection[CodeType]] = {}

    # The files of modules that it has no use for. Listeners that want the same may share this set,
    # so that it need not be filled again.
    unwanted_modules: set[str] | None = None

    # While such a listener listens, no other can have a frame's lines go unreported again.
    needs_every_line = False

    def wants(self, file: str) -> bool:
        """The answer for a file must not change."""
        return False

    def wants_exceptions(self, file: str) -> bool:
        """False for a file that it wants only for the sake of its `starts`."""
        return self.wants(file)

    def entered(self, frame: FrameType) -> None:
        """The frame has started, or resumed."""

    def met_exception(self, frame: FrameType, error: BaseException) -> None:
        """The frame has raised the exception, or got it from a call.

        A bare `raise` is not reported. A frame that has no handlers may not be, unless followed.
        """

    def reached_line(self, frame: FrameType) -> None:
        """The frame is about to run another line."""

    def left(self, frame: FrameType, how: FrameExit, value: Any) -> None:
        """`value` is what the frame returned or yielded."""


class Backend(ABC):
    def __init__(self) -> None:
        self.listeners: tuple[ExecutionListener, ...] = ()
        self.interested: dict[str, tuple[ExecutionListener, ...]] = {}  # by file

    def set_listeners(self, listeners: tuple[ExecutionListener, ...]) -> None:
        self.listeners = listeners
        self.interested.clear()

    def listeners_of(self, frame: FrameType) -> tuple[ExecutionListener, ...]:
        return self.listeners_for(frame.f_code.co_filename)

    def listeners_for(self, file: str) -> tuple[ExecutionListener, ...]:
        found = self.interested.get(file)
        if found is None:
            found = self.interested[file] = tuple(
                each for each in self.listeners if each.wants(file)
            )
        return found

    def report_entry(self, frame: FrameType) -> None:
        code = frame.f_code
        for listener in self.listeners_for(code.co_filename):
            if listener.starts is None or code in listener.starts:
                listener.entered(frame)

    def report_exception(self, frame: FrameType, error: BaseException) -> None:
        # The stack has no room for a listener, whose own error would replace the application's.
        if not issubclass(type(error), RecursionError):
            for listener in self.listeners_of(frame):
                listener.met_exception(frame, error)

    def report_line(self, frame: FrameType) -> None:
        for listener in self.listeners_of(frame):
            listener.reached_line(frame)

    def report_exit(self, frame: FrameType, how: FrameExit, value: Any) -> None:
        for listener in self.listeners_of(frame):
            listener.left(frame, how, value)

    @abstractmethod
    def join_thread(self) -> None:
        """Makes sure that the current thread reports its events."""

    @abstractmethod
    def spare_thread(self) -> None: ...

    @abstractmethod
    def follow(self, frame: FrameType, *, lines: bool) -> None: ...

    @abstractmethod
    def unfollow_lines(self, frame: FrameType) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
