"""Factories that the command line names, which need not have the shape of `make_app`."""

import operator
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any

from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.observations import Observation
from pytest_llmfault._reports.printing import block, call
from pytest_llmfault._reports.source import SourceWriter
from pytest_llmfault._simulation.simulation import Simulation
from pytest_llmfault._subjects.actions import Invoke
from pytest_llmfault._subjects.arguments import Arguments
from pytest_llmfault._subjects.functions import Factory, FunctionCall, NotCallable, printed_call
from pytest_llmfault._subjects.program import Program
from pytest_llmfault._subjects.subject import Conditions, OpenWorkspace, Play

__tracebackhide__ = True

_FUNCTION = "function"  # the `start_form` of what has turned out not to be a factory


class BuiltCall(Factory):
    """Builds an object for each scenario, and calls it, or a method of it, with arguments."""

    _variable = "built"

    def __init__(
        self, build: Callable[..., Any], path: str, method: str, arguments: Arguments
    ) -> None:
        """`method` is a dotted name, and is empty if the object itself is called."""
        super().__init__(build, path)
        self._method, self._arguments = method, arguments
        self.takes_prompts = arguments.has_prompt

    def _invoker_of(self, made: Any) -> Invoke:
        function = operator.attrgetter(self._method)(made) if self._method else made
        return self._arguments.invoker(super()._invoker_of(function))

    def _refuse_web_application(self, made: Invoke) -> None:
        """The user has said how to call it, whatever its parameters suggest."""

    def printed(self, source: SourceWriter, statements: Callable[[str], list[str]]) -> list[str]:
        def calling(built: str) -> list[str]:
            function = f"{built}.{self._method}" if self._method else built
            return printed_call(function, self._arguments, source, statements)

        return super().printed(source, calling)

    def as_argument(self, source: SourceWriter) -> str:
        body = self.printed(source, lambda invoke: [f"yield {invoke}"])
        keyword = "async def" if self.learned.starts_async else "def"
        source.definitions.append(f"{keyword} make_subject():\n{block(body)}")
        return "make_subject"


class _FactoryWithArguments(Factory):
    def __init__(self, function: Callable[..., Any], arguments: Arguments, path: str) -> None:
        super().__init__(function, path)
        self._function, self._arguments = function, arguments
        self.make_app, self.takes_harness = lambda: arguments.invoker(function)(""), False

    def _printed_factory(self, source: SourceWriter) -> str:
        function = source.write_named(self._function, self._path, "make_app")
        written = self._arguments.made_for(self._function, "").written(source)
        return f"lambda: {call(function, written)}"


class _DoesTheWork(BaseException):
    """What was started as a factory is none, so its scenario starts again."""


class FactoryOrFunction(Program):
    """What takes no prompt: a factory of `ask`, or a function that does the work itself.

    Only calling it tells which. A fork that finds out sends that back in `learned`.
    """

    def __init__(self, function: Callable[..., Any], arguments: Arguments, path: str) -> None:
        self._function = FunctionCall(function, arguments, path)
        self._factory = Factory(function, path)
        if arguments != Arguments():
            self._factory = _FactoryWithArguments(function, arguments, path)
        self.learned = self._function.learned = self._factory.learned

    @property
    def _program(self) -> Program:
        return self._function if self.learned.start_form == _FUNCTION else self._factory

    @property
    def takes_prompts(self) -> bool:  # type: ignore[override]
        return self._program.takes_prompts

    @property
    def starts_afresh(self) -> bool:  # type: ignore[override]
        return self._program.starts_afresh

    @property
    def name(self) -> str:
        return self._function.name

    async def play(
        self, play: Play, conditions: Conditions, open_workspace: OpenWorkspace
    ) -> Observation:
        try:
            return await super().play(play, conditions, open_workspace)
        except _DoesTheWork:
            self.learned.start_form, self.learned.starts_async = _FUNCTION, False
        return await super().play(play, conditions, open_workspace)

    async def start(self, simulation: Simulation, exits: AsyncExitStack, on_loop: bool) -> Invoke:
        try:
            return await self._program.start(simulation, exits, on_loop)
        except HarnessError:
            raise
        except (Exception, SystemExit) as error:
            # A generator may yield something else before it asks a model.
            streams = isinstance(error, NotCallable) and "generator" in self.learned.start_form
            has_been_called = self.learned.calls_async is not None
            if has_been_called or not (streams or simulation.provider.journal.attempts):
                raise
            raise _DoesTheWork from None

    def printed(self, source: SourceWriter, statements: Callable[[str], list[str]]) -> list[str]:
        return self._program.printed(source, statements)

    def as_argument(self, source: SourceWriter) -> str:
        return self._program.as_argument(source)
