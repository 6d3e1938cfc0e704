"""Places in the application's code, and the exceptions that passed through them."""

from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

from pytest_llmfault._model.owners import Role
from pytest_llmfault._model.snapshots import Original


class Site(NamedTuple):
    """A line of the application."""

    file: str
    line: int
    function: str


class Definition(NamedTuple):
    """Where a function is written."""

    file: str
    line: int
    qualname: str

    @classmethod
    def of(cls, code: CodeType) -> "Definition":
        return cls(code.co_filename, code.co_firstlineno, code.co_qualname)


class Frame(NamedTuple):
    """A line on the way to a request or an exception, and whose code it is."""

    site: Site
    role: Role  # "application", which includes its tests, "library", "sdk" or "retrier"
    package: str = ""


class Surroundings(NamedTuple):
    """What the source says around a line, within its function. Each number is another line."""

    handler: int | None = None  # the innermost `except` that may swallow what the line raises
    handler_ends_it: bool = False  # that `except` never raises, and gives a result
    handling: int | None = None  # the `except` that the line is part of
    loop: int | None = None  # the innermost loop that repeats the line
    loop_handler: int | None = None  # the innermost `except` after which a loop goes on
    wait: int | None = None  # a sleep in that loop, or in the `except` that the line is part of
    decorator: int | None = None
    returns_whole: bool = False  # the line returns what it calls, untouched


@dataclass(frozen=True, slots=True, kw_only=True)
class Raised:
    """An exception as plain data."""

    name: str
    classes: tuple[str, ...]  # its own class and then each base, as in "builtins.KeyError"
    message: str
    identity: int  # equal for the events that one exception object passed through
    site: Site | None = None  # the innermost line of its traceback that is the application's
    path: tuple[Frame, ...] = ()  # its traceback, the outermost line first
    origin: Definition | None = None  # the function that raised it
    origin_module: str = ""
    origin_role: Role | None = None  # whose code that function is
    cause: "Raised | None" = None
    context: "Raised | None" = None
    members: "tuple[Raised, ...]" = ()  # of an exception group
    original: Original = field(default_factory=Original, repr=False, compare=False)

    def is_a(self, *kinds: type[BaseException]) -> bool:
        return any(f"{kind.__module__}.{kind.__qualname__}" in self.classes for kind in kinds)

    @property
    def is_built_in(self) -> bool:
        return self.classes[0].startswith("builtins.")

    def release(self) -> None:
        self.original.release()
        for other in filter(None, (self.cause, self.context, *self.members)):
            other.release()


class HandlerRun(NamedTuple):
    """One entry into an `except` block."""

    site: Site
    order: int
    call: int | None
