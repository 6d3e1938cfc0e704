"""Places in the application's code, and the exceptions that passed through them."""

from dataclasses import dataclass, field
from types import CodeType
from typing import Literal, NamedTuple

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


class SourceFacts(NamedTuple):
    """What the source says about a line, within its function."""

    loop: int | None = None  # the line of the innermost loop that repeats it
    decorator: int | None = None  # the line of the function's first decorator
    returns_whole: bool = False  # the line returns what it calls, untouched


class Frame(NamedTuple):
    """A line on the way to a request or an exception, and whose code it is."""

    site: Site
    role: Role  # "application", which includes its tests, "library", "sdk" or "retrier"
    package: str = ""
    first_line: int = 1  # of its function
    source: SourceFacts = SourceFacts()  # It is read only for the paths of an attempt.

    def at_line(self, line: int) -> "Frame":
        """Another line of the same function."""
        return Frame(self.site._replace(line=line), self.role, self.package, self.first_line)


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
    deepest: "Raised | None" = None  # where its chain of causes began, if it has one
    members: "tuple[Raised, ...]" = ()  # of an exception group
    original: Original = field(default_factory=Original, repr=False, compare=False)

    def is_a(self, *kinds: type[BaseException]) -> bool:
        return any(f"{kind.__module__}.{kind.__qualname__}" in self.classes for kind in kinds)

    @property
    def is_built_in(self) -> bool:
        return self.classes[0].startswith("builtins.")

    def release(self) -> None:
        self.original.release()
        for other in filter(None, (self.cause, self.context, self.deepest, *self.members)):
            other.release()


class SeenError(NamedTuple):
    """An exception that passed through the application, which may have caught it."""

    raised: Raised
    after_attempt: int | None  # the number of the latest attempt when it was raised


# A `with` block counts only if its context manager ended the exception or raised another. A sleep
# counts if it follows a failure in the same call.
HandlerKind = Literal["except", "finally", "with", "sleep"]
HandlerOutcome = Literal[
    "not matched",  # The exception reached this `except`, which is for other classes.
    "running",  # The block had not ended when the history was taken.
    "raised",  # The exception, or another, came out of the block.
    "ended",  # The code carried on, or returned.
    "asked again",  # A request followed, from the block or from the line that had failed.
]


class HandlerRun(NamedTuple):
    """One thing that the application or a library did about a failure."""

    path: tuple[
        Frame, ...
    ]  # It ends at the `except`, the `with`, or the first line of a `finally`.
    kind: HandlerKind
    outcome: HandlerOutcome
    error: Raised | None  # only its classes and those of its context. A sleep has none.
    call: int | None
    attempt: int | None  # the number of the attempt whose failure this was, if it was an attempt's
    order: int

    @property
    def site(self) -> Site:
        return self.path[-1].site

    @property
    def was_entered(self) -> bool:
        return self.outcome != "not matched"
