"""Programs that are a function of a prompt: one that a factory builds, or one in a module."""

import contextlib
import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from typing import Any, Literal

from pytest_llmfault._reports.printing import block
from pytest_llmfault._reports.source import SourceWriter
from pytest_llmfault._simulation.simulation import Simulation
from pytest_llmfault._subjects.actions import Invoke
from pytest_llmfault._subjects.inputs import PROMPT, has_prompt, with_prompt
from pytest_llmfault._subjects.program import NeedsLoop, Program

__tracebackhide__ = True

# What a factory returns. Only calling it tells for sure.
_Form = Literal["plain", "coroutine", "generator", "async generator", "context", "async context"]
_ASYNC_FORMS = ("coroutine", "async generator", "async context")

_USAGE = "make_app() must take no arguments and return ask(prompt), as `lambda: Agent().ask` does."


class NotCallable(TypeError):
    """`make_app` returned something other than `ask`. The argument is its `repr`."""

    def __str__(self) -> str:
        return f"{_USAGE} It returned {self.args[0]}."


def as_program(given: object) -> Program:
    """The program that a user's object stands for, in `verify` and on the command line."""
    if isinstance(given, Program):
        return given
    if not callable(given):
        raise TypeError(f"{_USAGE} Got {given!r}.")
    return Factory(given)


class FunctionCall(Program):
    """A function that needs no building, with the arguments that it is called with."""

    starts_afresh = False

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        path: str | None = None,
    ) -> None:
        """`path` is the `module:name` under which the command line has found the function."""
        super().__init__()
        self._function, self._args, self._kwargs, self._path = function, args, kwargs, path
        self.takes_prompts = has_prompt((args, kwargs))

    @property
    def name(self) -> str:
        return self._path or _qualified_name(self._function)

    async def start(self, simulation: Simulation, exits: AsyncExitStack, on_loop: bool) -> Invoke:
        if self._takes_just_the_prompt():
            return self._function

        def invoke(prompt: str) -> Any:
            args, kwargs = with_prompt((self._args, self._kwargs), prompt)
            return self._function(*args, **kwargs)

        return invoke

    def _takes_just_the_prompt(self) -> bool:
        return (self._args, self._kwargs) == ((PROMPT,), {})

    def as_argument(self, source: SourceWriter) -> str:
        return f"lambda: {source.write_named(self._function, self._path, 'function')}"

    def printed(self, source: SourceWriter, statements: Callable[[str], list[str]]) -> list[str]:
        function = source.write_named(self._function, self._path, "function")
        return _assigned(function, source, statements)


class Factory(Program):
    """The user's `make_app`, which returns or yields the function, and may be async."""

    def __init__(self, make_app: Callable[..., Any], path: str | None = None) -> None:
        """`path` is the `module:name` under which the command line has found the factory."""
        super().__init__()
        self.make_app, self._path = make_app, path
        self._note_form("coroutine" if inspect.iscoroutinefunction(make_app) else "plain")
        self.takes_harness = False
        with contextlib.suppress(ValueError):  # a built-in has no signature
            parameter = inspect.signature(make_app).parameters.get("llmfault")
            # A default, as in `lambda llmfault=llmfault: ...`, is the test's own choice.
            self.takes_harness = parameter is not None and parameter.default is parameter.empty

    @property
    def name(self) -> str:
        return _qualified_name(self.make_app)

    def as_argument(self, source: SourceWriter) -> str:
        return source.write_named(self.make_app, self._path, "make_app")

    def _note_form(self, form: _Form) -> None:
        self.learned.start_form, self.learned.starts_async = form, form in _ASYNC_FORMS

    async def start(self, simulation: Simulation, exits: AsyncExitStack, on_loop: bool) -> Invoke:
        given = {"llmfault": simulation.make_harness(simulation)} if self.takes_harness else {}
        try:
            made = self.make_app(**given)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next is None:
                error.add_note(_USAGE)
            raise
        self._note_form(form := _form_of(made))
        if self.learned.starts_async and not on_loop:
            if inspect.iscoroutine(made):
                made.close()
            raise NeedsLoop
        match form:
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
            raise NotCallable(repr(made))
        invoke: Invoke = made
        return invoke

    def printed(self, source: SourceWriter, statements: Callable[[str], list[str]]) -> list[str]:
        form, building = self.learned.start_form, self._printed_call(source)
        if form == "plain":
            return _assigned(building, source, statements)
        if form == "coroutine":
            return _assigned(f"await {building}", source, statements)
        name = _free_name(source)
        keyword = "async with" if self.learned.starts_async else "with"
        return [f"{keyword} {building} as {name}:", block(statements(name))]

    def _printed_call(self, source: SourceWriter) -> str:
        form, function = self.learned.start_form, self.as_argument(source)
        given = "llmfault=llmfault" if self.takes_harness else ""
        if form.endswith("generator"):
            wrap = "contextmanager" if form == "generator" else "asynccontextmanager"
            return f"{source.module('contextlib')}.{wrap}({function})({given})"
        if function.startswith("lambda: "):
            return function.removeprefix("lambda: ")
        if function.startswith("lambda "):
            return f"({function})({given})"
        return f"{function}({given})"


def _qualified_name(function: object) -> str:
    return ":".join(getattr(function, part, "") for part in ("__module__", "__qualname__"))


def _assigned(
    expression: str, source: SourceWriter, statements: Callable[[str], list[str]]
) -> list[str]:
    if expression.isidentifier():
        return statements(expression)
    name = _free_name(source)
    return [f"{name} = {expression}", *statements(name)]


def _free_name(source: SourceWriter) -> str:
    return "ask_app" if "ask" in source.names else "ask"


def _form_of(made: object) -> _Form:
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
