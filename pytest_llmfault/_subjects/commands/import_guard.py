"""Stops an import of the user's code before it does something that each call must do for itself."""

import atexit
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NoReturn, Self
from unittest import mock

from pytest_llmfault._clock import outwards
from pytest_llmfault._provider import Provider
from pytest_llmfault._subjects.commands.streams import standard_streams
from pytest_llmfault._workspace import hearing_every_event

__tracebackhide__ = True

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
# Of Python's audit events, those that begin like this reach outside the process.
_OUTWARD = ("open", "os.", "shutil.", "socket.", "sqlite3.", "subprocess.", "tempfile.")
_HARMLESS = ("os.putenv", "os.unsetenv", "socket.gethostname")
_LISTING = ("os.listdir", "os.scandir")
# These raise no event. Each gives what differs from call to call, or does what a fork would lack.
_ONCE_FOR_EACH_CALL = (
    (os, "urandom"),
    (os, "getpid"),
    (os, "write"),
    (signal, "signal"),
    (atexit, "register"),
)


class MustBeRepeated(BaseException):
    """Not an `Exception`, which the module might catch."""


class ImportGuard:
    """Inside it, code may compute, set variables, and read code and what is installed."""

    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._readings = provider.clock.readings
        self._has_refused = False
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        refuse, start_thread = self._refuse, threading.Thread.start

        class Arguments(list[str]):
            __getitem__ = __iter__ = __len__ = __contains__ = staticmethod(refuse)

        stdin, stdout, stderr = standard_streams()
        for name, value in ("stdin", stdin), ("stdout", stdout), ("stderr", stderr):
            self._patch(sys, name, value)
        self._patch(sys, "argv", Arguments())
        self._patch(self._provider, "open", refuse)
        for name in ("readinto", "readall"):
            self._patch(stdin.buffer.raw, name, refuse)
        for stream in stdout, stdout.buffer, stderr, stderr.buffer:
            self._patch(stream, "write", refuse)
        for name in ("stat", "access"):
            self._patch(os, name, _checked(getattr(os, name), self._look_at))
        for module, name in _ONCE_FOR_EACH_CALL:
            self._patch(module, name, _checked(getattr(module, name), self._act))
        checked_start = _checked(start_thread, self._act)
        self._patch(threading.Thread, "start", lambda thread: checked_start(thread))
        self._exits.enter_context(hearing_every_event(self._hear))
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def check(self) -> None:
        """Raises if the time was read, or if a module has swallowed a refusal."""
        if self._has_refused or self._provider.clock.readings != self._readings:
            raise MustBeRepeated

    def _patch(self, owner: object, name: str, value: object) -> None:
        self._exits.enter_context(mock.patch.object(owner, name, value))

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        self._has_refused = True
        raise MustBeRepeated

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _LISTING or (event == "open" and not arguments[2] & _WRITING):
            self._look_at(arguments[0])
        elif event.startswith(_OUTWARD) and event not in _HARMLESS:
            self._act()

    def _act(self, *_: object) -> None:
        if self._is_by_the_user():
            self._refuse()

    def _look_at(self, path: Any = None, *_: object) -> None:
        if not isinstance(path, int):
            name = os.path.abspath(os.fsdecode(path or "."))
            is_installed = name.startswith((sys.prefix + os.sep, sys.base_prefix + os.sep))
            if not is_installed and not name.endswith(".py"):  # A call may change it.
                self._act()

    def _is_by_the_user(self) -> bool:
        """False for Python's own loading of code, and for what a library does as it is imported."""
        for frame in outwards(sys._getframe()):
            code = frame.f_code
            if code.co_filename.startswith("<frozen importlib"):
                return False
            if code.co_name == "<module>":
                return self._provider.sources.owners.of(code.co_filename).is_the_users
        return False


def _checked(original: Callable[..., Any], check: Callable[..., None]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        check(*args)
        return original(*args, **kwargs)

    return functools.partial(call)  # Like a built-in, it does not bind as a class's attribute.
