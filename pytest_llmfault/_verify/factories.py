"""Builds the application from a factory of any shape, and tears it down."""

import contextlib
import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from dataclasses import dataclass
from typing import Any, Literal

__tracebackhide__ = True

Shape = Literal["plain", "coroutine", "generator", "async generator", "context", "async context"]
_USAGE = "make_app() must take no arguments and return ask(prompt), as `lambda: Agent().ask` does."


class NotCallable(TypeError):
    """`make_app` returned something other than `ask`."""

    def __init__(self, returned: object) -> None:
        super().__init__(f"{_USAGE} It returned {returned!r}.")
        self.returned = returned


class NeedsLoop(Exception):
    """The factory has turned out to be async."""


@dataclass(frozen=True)
class Ready:
    """The factory of an `ask` that needs no building, and that `module` has under `name`."""

    ask: Callable[[str], Any]
    module: str
    name: str

    def __call__(self) -> Callable[[str], Any]:
        return self.ask


class Factory:
    def __init__(self, make_app: Callable[..., Any]) -> None:
        if not callable(make_app):
            raise TypeError(f"{_USAGE} Got {make_app!r}.")
        self.make_app = make_app
        self.shape: Shape = "coroutine" if inspect.iscoroutinefunction(make_app) else "plain"
        self.takes_harness = False
        with contextlib.suppress(ValueError):  # a built-in has no signature
            parameter = inspect.signature(make_app).parameters.get("llmfault")
            # A default, as in `lambda llmfault=llmfault: ...`, is the test's own choice.
            self.takes_harness = parameter is not None and parameter.default is parameter.empty

    @property
    def is_async(self) -> bool:
        """Only what it returns tells for sure, so this may change after the first build."""
        return self.shape in ("coroutine", "async generator", "async context")

    async def build(
        self, exits: AsyncExitStack, harness: Callable[[], object], on_loop: bool
    ) -> Any:
        """Returns `ask`, and leaves the teardown on `exits`. Suspends only `on_loop`."""
        try:
            made = self.make_app(llmfault=harness()) if self.takes_harness else self.make_app()
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next is None:
                error.add_note(_USAGE)
            raise
        self.shape = _shape_of(made)
        if self.is_async and not on_loop:
            if inspect.iscoroutine(made):
                made.close()
            raise NeedsLoop
        match self.shape:
            case "coroutine":
                made = await made
            case "generator":
                made = exits.enter_context(contextlib.contextmanager(lambda: made)())
            case "async generator":
                manager = contextlib.asynccontextmanager(lambda: made)()
                made = await exits.enter_async_context(manager)
            case "context":
                made = exits.enter_context(made)
            case "async context":
                made = await exits.enter_async_context(made)
        if not callable(made):
            if inspect.iscoroutine(made):
                made.close()
            raise NotCallable(made)
        return made


def _shape_of(made: object) -> Shape:
    if inspect.isawaitable(made):
        return "coroutine"
    if inspect.isgenerator(made):
        return "generator"
    if inspect.isasyncgen(made):
        return "async generator"
    # An agent may be both callable and a context manager, and is then `ask` itself. What
    # `contextmanager` makes is callable only as a decorator.
    decorators = contextlib.ContextDecorator, contextlib.AsyncContextDecorator
    if callable(made) and not isinstance(made, decorators):
        return "plain"
    if isinstance(made, AbstractContextManager):
        return "context"
    return "async context" if isinstance(made, AbstractAsyncContextManager) else "plain"
