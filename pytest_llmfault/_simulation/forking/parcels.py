"""Carries a history out of a fork, with the application's own values and exceptions in it.

Plain pickling would fail on a lock or a local class, drop tracebacks, and import the application.
"""

import io
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from traceback import walk_tb
from types import FrameType, FunctionType, ModuleType, TracebackType
from typing import Any

from pytest_llmfault._provider.sites import Sources
from pytest_llmfault._simulation.forking import stand_ins

# A result may refer to a client, and through it to half of the process.
_MOST_OBJECTS = 5000
# Of a frame's globals, these tell a test's module and a hidden frame.
_FLAGS = ("@pytest_ar", "__tracebackhide__")
_OURS = __name__.partition(".")[0] + "."

_Line = tuple[str, str, str, int, tuple[str, ...], int]


class Parcels:
    """It must be made before the fork. A class then has the same address on both sides."""

    def __init__(self) -> None:
        self._classes = {id(cls): cls for cls in _all_classes()}

    def pack(self, value: object, *, is_foreign: bool = False) -> bytes:
        file = io.BytesIO()
        _Packer(self, file, is_foreign).dump(value)
        return file.getvalue()

    def unpack(self, data: bytes) -> Any:
        _unpacking.append(self)
        try:
            return pickle.loads(data)
        finally:
            _unpacking.pop()

    def is_shared(self, cls: type) -> bool:
        return self._classes.get(id(cls)) is cls


_unpacking: list[Parcels] = []


def _all_classes() -> Iterator[type]:
    seen, waiting = set(), [object]
    while waiting:
        if id(cls := waiting.pop()) not in seen:
            seen.add(id(cls))
            waiting += type.__subclasses__(cls)
            yield cls


class _Packer(pickle.Pickler):
    def __init__(self, parcels: Parcels, file: io.BytesIO, is_foreign: bool) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._parcels = parcels
        self._is_foreign = is_foreign  # It packs one of the application's objects.
        self._room = _MOST_OBJECTS

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if issubclass(cls, type):
            return self._class(value)
        if cls is FunctionType:
            return NotImplemented if _is_in_library(value) else stand_ins.reduce_opaque(value)
        if issubclass(cls, BaseException):
            return self._exception(value)
        if cls.__module__.startswith(_OURS):
            return NotImplemented
        if self._is_foreign:
            return self._foreign(value)
        if cls.__module__ == "builtins" and callable(value):
            return NotImplemented if _is_in_library(value) else self._foreign(value)
        # Each of the application's objects is packed apart, so that a bad one spoils no other.
        return _unpack_foreign, (self._apart(value), stand_ins.shown(value))

    def _apart(self, value: object) -> bytes:
        with suppress(Exception):
            return self._parcels.pack(value, is_foreign=True)
        return b""

    def _class(self, cls: type) -> Any:
        if cls.__module__ == "builtins" and cls.__name__ in vars(sys.modules["builtins"]):
            return NotImplemented
        if self._parcels.is_shared(cls):
            return _shared_class, (id(cls),)
        return NotImplemented if _is_in_library(cls) else stand_ins.reduce_class(cls)

    def _foreign(self, value: object) -> Any:
        cls = type(value)
        self._room -= 1
        # The finalizer of a copy would close what the parent has open.
        if self._room < 0 or hasattr(cls, "__del__") or cls is ModuleType:
            return stand_ins.reduce_opaque(value)
        if not self._can_name(cls):
            return stand_ins.reduce_instance(value)
        with suppress(Exception):
            return value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return stand_ins.reduce_opaque(value)

    def _can_name(self, cls: type) -> bool:
        return self._parcels.is_shared(cls) or _is_in_library(cls)

    def _exception(self, error: BaseException) -> Any:
        """An SDK's exception needs keywords that pickle does not know, so `__init__` is skipped."""
        cls = type(error)
        own = None
        if self._can_name(cls) and cls.__reduce__ is not _builtin_base(cls).__reduce__:
            own = self._apart(error.__reduce__())
        lines = [_line(frame, number) for frame, number in walk_tb(error.__traceback__)]
        fields = vars(error) | ({} if self._can_name(cls) else stand_ins.wording(error))
        state = fields, lines, error.__cause__, error.__context__, error.__suppress_context__
        arguments = error.__reduce__()[1] if isinstance(error, OSError) and not own else error.args
        return _new_exception, (cls, arguments, own), state, None, None, _fill_exception


def _is_in_library(named: Any) -> bool:
    """Whether the parent can find it by its name, without importing the application."""
    found: Any = sys.modules.get(getattr(named, "__module__", None) or "")
    if found is None or Sources().source_of(vars(found).get("__file__") or "<frozen"):
        return False
    for name in named.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is named


def _shared_class(address: int) -> type:
    return _unpacking[-1]._classes[address]


def _unpack_foreign(data: bytes, shown: str) -> object:
    with suppress(Exception):
        return pickle.loads(data)
    return stand_ins.Opaque(shown)


def _builtin_base(cls: type[BaseException]) -> type[BaseException]:
    bases = (base for base in cls.__mro__ if issubclass(base, BaseException))
    return next(base for base in bases if base.__module__ == "builtins")


def _new_exception(cls: type[BaseException], args: Any, own: bytes | None) -> BaseException:
    if own:
        with suppress(Exception):
            make, given, *_ = pickle.loads(own)
            rebuilt: BaseException = make(*given)
            rebuilt.args = args  # urllib3's own pickling leaves the pool out of the message.
            return rebuilt
    base = _builtin_base(cls)
    with suppress(Exception):
        error = base.__new__(cls, *args)
        base.__init__(error, *args)
        return error
    return type(cls.__name__, (Exception,), {})(*args)  # type: ignore[no-any-return]


def _fill_exception(error: BaseException, state: Any) -> None:
    fields, lines, cause, context, suppresses = state
    vars(error).update(fields)
    traceback = None
    for *function, number in reversed(lines):
        traceback = TracebackType(traceback, _frame(*function), -1, number)
    for name, value in (
        ("__traceback__", traceback),
        ("__cause__", cause),
        ("__context__", context),
        ("__suppress_context__", suppresses),
    ):
        object.__setattr__(error, name, value)  # The class may be a frozen dataclass.


def _line(frame: FrameType, number: int) -> _Line:
    code, flags = frame.f_code, tuple(flag for flag in _FLAGS if flag in frame.f_globals)
    module = str(frame.f_globals.get("__name__"))
    return module, code.co_filename, code.co_qualname, code.co_firstlineno, flags, number or 0


@lru_cache(maxsize=4096)
def _frame(module: str, file: str, name: str, first: int, flags: tuple[str, ...]) -> FrameType:
    """A frame that reads as the fork's did. A generator's has no link to the present stack."""
    code = _never_started.__code__.replace(
        co_filename=file, co_name=name.rpartition(".")[2], co_qualname=name, co_firstlineno=first
    )
    scope = {"__name__": module, "__file__": file, **dict.fromkeys(flags, True)}
    return FunctionType(code, scope)().gi_frame  # type: ignore[no-any-return]


def _never_started() -> Iterator[None]:
    yield
