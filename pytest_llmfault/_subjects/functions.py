"""Programs that are a function of a prompt: one that a factory builds, or one in a module."""

import contextlib
import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from typing import Any, Literal

from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._reports.printing import block, call
from pytest_llmfault._reports.source import SourceWriter
from pytest_llmfault._simulation.simulation import Simulation
from pytest_llmfault._subjects.actions import Invoke
from pytest_llmfault._subjects.arguments import Arguments
from pytest_llmfault._subjects.interfaces import interface_of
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


class MadeWebApplication(HarnessError):
    """`make_app` returned what seems to be an ASGI or a WSGI application."""


def as_program(given: object) -> Program:
    """The program that a user's object stands for, in `verify` and on the command line."""
    if isinstance(given, Program):
        return given
    if not callable(given):
        raise TypeError(f"{_USAGE} Got {given!r}.")
    if interface_of(given) and not inspect.isroutine(given):
        raise TypeError(f"{_USAGE} For a web application, give verify() apps.http(app).")
    return Factory(given)


class FunctionCall(Program):
    """A function that needs no building, with the arguments that it is called with."""

    starts_afresh = False

    def __init__(
        self, function: Callable[..., Any], arguments: Arguments, path: str | None = None
    ) -> None:
        """`path` is the `module:name` under which the command line has found the function."""
        super().__init__()
        self._function, self._arguments, self._path = function, arguments, path
        self.takes_prompts = arguments.has_prompt

    def __call__(self) -> Invoke:
        """Returns `ask(prompt)`, as any factory does."""
        return self._arguments.invoker(self._function)

    @property
    def name(self) -> str:
        return self._path or _qualified_name(self._function)

    async def start(self, simulation: Simulation, exits: AsyncExitStack, on_loop: bool) -> Invoke:
        return self()

    def as_argument(self, source: SourceWriter) -> str:
        function = source.write_named(self._function, self._path, "function")
        if self._arguments.are_just_the_prompt(self._function):
            return f"lambda: {function}"
        return _function_call(function, self._arguments, source)

    def printed(self, source: SourceWriter, statements: Callable[[str], list[str]]) -> list[str]:
        function = source.write_named(self._function, self._path, "function")
        if self._arguments.are_just_the_prompt(self._function):
            return _assigned(function, source, statements)
        return printed_call(function, self._arguments, source, statements)


def printed_call(
    function: str,
    arguments: Arguments,
    source: SourceWriter,
    statements: Callable[[str], list[str]],
) -> list[str]:
    """As `Program.printed`, for the function that this expression gives."""
    return _assigned(f"{_function_call(function, arguments, source)}()", source, statements)


def _function_call(function: str, arguments: Arguments, source: SourceWriter) -> str:
    return call(f"{source.use('apps')}.function", [function, *arguments.written(source)])


class Factory(Program):
    """The user's `make_app`, which returns or yields the function, and may be async."""

    _variable = "ask"  # what a reproduction calls the object that is built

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
        return self._printed_factory(source)

    def _printed_factory(self, source: SourceWriter) -> str:
        if self._path is None:
            return source.write(self.make_app, "make_app")
        return source.write_named(self.make_app, self._path, "make_app")

    def _note_form(self, form: _Form) -> None:
        self.learned.start_form, self.learned.starts_async = form, form in _ASYNC_FORMS

    async def start(self, simulation: Simulation, exits: AsyncExitStack, on_loop: bool) -> Invoke:
        given = {"llmfault": simulation.make_harness(simulation)} if self.takes_harness else {}
        made = await self.build(given, exits, on_loop)
        self._refuse_web_application(made)
        return made

    def _refuse_web_application(self, made: Invoke) -> None:
        if interface := interface_of(made):
            raise MadeWebApplication(
                f"{_USAGE} What it returned takes the arguments of a web application ({interface})."
                " If it is one, give verify() apps.http(make_app)."
            )

    def can_be_called(self) -> bool:
        """Whether it needs no argument but the harness."""
        try:
            inspect.signature(self.make_app).bind(**({"llmfault": 0} if self.takes_harness else {}))
        except TypeError:
            return False
        except ValueError:  # A built-in has no signature.
            pass
        return True

    async def build(self, given: dict[str, object], exits: AsyncExitStack, on_loop: bool) -> Invoke:
        """As `start`, with the keywords that `make_app` gets."""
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
        return self._invoker_of(made)

    def _invoker_of(self, made: Any) -> Invoke:
        if not callable(made):
            if inspect.iscoroutine(made):
                made.close()
            raise NotCallable(repr(made))
        invoke: Invoke = made
        return invoke

    def printed(self, source: SourceWriter, statements: Callable[[str], list[str]]) -> list[str]:
        form, building = self.learned.start_form, self._printed_call(source)
        if form == "plain":
            return _assigned(building, source, statements, self._variable)
        if form == "coroutine":
            return _assigned(f"await {building}", source, statements, self._variable)
        name = _free_name(source, self._variable)
        keyword = "async with" if self.learned.starts_async else "with"
        return [f"{keyword} {building} as {name}:", block(statements(name))]

    def _printed_call(self, source: SourceWriter) -> str:
        form, function = self.learned.start_form, self._printed_factory(source)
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
    expression: str,
    source: SourceWriter,
    statements: Callable[[str], list[str]],
    variable: str = "ask",
) -> list[str]:
    if expression.isidentifier():
        return statements(expression)
    name = _free_name(source, variable)
    return [f"{name} = {expression}", *statements(name)]


def _free_name(source: SourceWriter, name: str) -> str:
    return f"{name}_app" if name in source.names else name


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
