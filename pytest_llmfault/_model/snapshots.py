"""The application's values as plain data, which is all that checks and reports may read."""

from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple, Self

from pytest_llmfault._model.commands import CommandResult
from pytest_llmfault._model.markers import has_marker
from pytest_llmfault._model.values import Leaf, body_of, copy_of, http_status, leaves
from pytest_llmfault._model.web import WebResponse
from pytest_llmfault._safety.showing import has_default_repr, message_of, name_of, show

# A function of a call's result, such as the user's `answer=` or `tier=`.
Reader = Callable[[Any], object]


class Original:
    """Holds one of the application's own objects for the test, which may want the real thing.

    It stays in its process: a pickled copy is empty, and so is one that has been released.
    """

    __slots__ = ("_held",)

    def __init__(self, *value: object) -> None:
        self._held = value

    @property
    def is_held(self) -> bool:
        return bool(self._held)

    def get(self) -> Any:
        assert self._held, "a check must read the snapshot, since the object itself is gone"
        return self._held[0]

    def release(self) -> None:
        self._held = ()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Original, ()


class Unreadable(Exception):
    """A reader raised an exception before the value was released. The message describes it."""


class _FailedReading(NamedTuple):
    description: str
    exception: Original

    def release(self) -> None:
        self.exception.release()


class Snapshot:
    """What can be read of a value without running its code.

    The costly parts are read when first asked for. `release` reads the rest, and lets the value go.
    """

    def __init__(self, value: Any) -> None:
        kind = type(value)
        self.original = self._copy = Original(value)
        self.type_name = name_of(kind)
        self.has_repr = not has_default_repr(kind)
        self.is_none = value is None
        self.text = str.__str__(value) if issubclass(kind, str) else None
        self.status: int | None = None  # set if the value is an HTTP response
        # Of a response with events: the text that they carry, if a reply was seen in them.
        self.streamed_text: str | None = None
        self.has_error_event = False
        self.exit_status: int | None = None  # set if the value is a command's result
        self.written: frozenset[str] = frozenset()  # the files that a command wrote
        self.files: Mapping[str, str] = {}  # the text of those that hold a reply of its call
        # Of a traced call's result: the flags in it and on the call's arguments, when it ended.
        self.flags: frozenset[Leaf] = frozenset()
        # By the id of the reader, which is the same in a fork that was made after the reader was.
        self._readings: dict[int, Snapshot | _FailedReading] = {}
        self._readers: list[Original] = []  # Holding them keeps their ids from being reused.

    @classmethod
    def of(cls, value: Any) -> Self:
        """Reads the value now, since the application may change it later."""
        snapshot = cls(value)
        snapshot.status = http_status(value)
        if type(value) is WebResponse and value.events is not None:
            snapshot.leaves = tuple(leaves([event.as_value() for event in value.events]))
            snapshot.streamed_text = value.text if has_marker(value.text) else None
            snapshot.has_error_event = value.has_error_event
        elif type(value) is CommandResult:
            snapshot.exit_status, snapshot.written = value.status, frozenset(value.files)
            snapshot.leaves = Leaf("stdout", value.stdout), Leaf("stderr", value.stderr)
        elif snapshot.status:
            snapshot.leaves = tuple(leaves(body_of(value), classes=True))
        else:
            snapshot.leaves = tuple(leaves(value, classes=True))
            snapshot._copy = Original(copy_of(value, 0, {}))
        return snapshot

    @cached_property
    def leaves(self) -> tuple[Leaf, ...]:
        """The plain values in it, and the class of each object. For a response, its body's."""
        return tuple(leaves(self.original.get(), classes=True))

    @cached_property
    def strings(self) -> tuple[str, ...]:
        return tuple(leaf.value for leaf in self.leaves if isinstance(leaf.value, str))

    @cached_property
    def items(self) -> tuple[str | None, ...] | None:
        """For a list or a tuple, each item that is a string, and None in place of any other."""
        value = self._copy.get()
        if type(value) not in (list, tuple):
            return None
        return tuple(str.__str__(item) if issubclass(type(item), str) else None for item in value)

    @cached_property
    def shown(self) -> str:
        return show(self._as_it_was())

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """The names that it may stand for. An enum's member has two: its value, then its name."""
        value = self.original.get()
        if issubclass(type(value), Enum):
            return Snapshot(value._value_).labels[-1], str(value._name_)
        return (self.shown if self.text is None else self.text,)

    def read(self, reader: Reader) -> "Snapshot":
        """What `reader` gives for the value. Its exception is raised, or else `Unreadable`."""
        __tracebackhide__ = True
        reading = self._reading(reader)
        if isinstance(reading, Snapshot):
            return reading
        if reading.exception.is_held:
            raise reading.exception.get()
        raise Unreadable(reading.description)

    def release(self, readers: Iterable[Reader] = ()) -> None:
        """From now on this is plain data, which can be read only by the `readers` given here."""
        if not self.original.is_held:
            return
        for reader in readers:
            self._reading(reader)
        for reading in self._readings.values():
            reading.release()
        _ = self.leaves, self.items, self.shown, self.labels
        self.original.release()
        self._copy.release()

    def _reading(self, reader: Reader) -> "Snapshot | _FailedReading":
        if id(reader) not in self._readings:
            value = self._as_it_was()
            self._readers.append(Original(reader))
            try:
                self._readings[id(reader)] = Snapshot(reader(value))
            except Exception as error:
                described = f"{name_of(type(error))}({message_of(error)!r})"
                self._readings[id(reader)] = _FailedReading(described, Original(error))
        return self._readings[id(reader)]

    def _as_it_was(self) -> Any:
        """The object itself if it is unchanged, since a user's function may test its identity."""
        value, copy = self.original.get(), self._copy.get()
        if copy is value or tuple(leaves(value, classes=True)) == self.leaves:
            return value
        return copy
