"""Wraps a callable so that its runs are recorded and meet their faults.

A wrapper reports to whichever harness is active when it is called, if there is any.
"""

import functools
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, aclosing, contextmanager, suppress
from contextvars import ContextVar
from types import CellType, CoroutineType, FunctionType, MethodType, SimpleNamespace
from typing import Any, get_type_hints

from pytest_llmfault._model.tools import Function, Watch
from pytest_llmfault._provider.tool_runs import ToolExchange, running_tool
from pytest_llmfault._simulation.tools.frameworks import is_injected
from pytest_llmfault._transports.patches import active_provider

__tracebackhide__ = True

_enclosing: ContextVar[ToolExchange | None] = ContextVar("llmfault_tool", default=None)


def watched(function: Function, name: str) -> Function:
    wrapper = _rebuilt(function, name, {})
    holder = wrapper.__func__ if isinstance(wrapper, MethodType) else wrapper
    vars(holder)["_llmfault_watch"] = Watch(name, function, wrapper)
    return wrapper


def _rebuilt(function: Function, name: str, preset: Mapping[str, Any]) -> Function:
    """A callable of the same kind, with the wrapper innermost.

    A decorator may be the tool's retry or timeout, so it must see the fault.
    """
    if isinstance(function, functools.partial):
        given = _named(function.func, function.args, function.keywords) or {}
        inner = _rebuilt(function.func, name, {**preset, **given})
        partial = functools.partial(inner, *function.args, **function.keywords)
        vars(partial).update(vars(function))
        return partial
    if isinstance(function, MethodType):
        given = _named(function.__func__, (function.__self__,), {}) or {}
        return MethodType(_rebuilt(function.__func__, name, {**preset, **given}), function.__self__)
    if isinstance(function, FunctionType):
        cells = function.__closure__ or ()
        if decorated := getattr(function, "__wrapped__", None):
            closure = tuple(
                CellType(_rebuilt(decorated, name, preset)) if _holds(cell, decorated) else cell
                for cell in cells
            )
            if any(new is not old for new, old in zip(closure, cells, strict=True)):
                return _with_closure(function, closure)
    elif not hasattr(function, "__name__") and not inspect.iscoroutinefunction(function):
        call = _rebuilt(type(function).__call__, name, preset)
        call.__name__, call.__doc__ = name, call.__doc__ or function.__doc__
        return MethodType(call, function)
    return _wrapped(function, name, preset)


def _holds(cell: CellType, value: object) -> bool:
    with suppress(ValueError):  # The variable has no value yet.
        return cell.cell_contents is value
    return False


def _with_closure(function: FunctionType, closure: tuple[CellType, ...]) -> Function:
    copy = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, closure
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)


def _named(function: Function, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
    """The arguments by name, less those that Python or a framework adds. None if they don't fit."""
    try:
        signature = inspect.signature(function)
        bound = signature.bind_partial(*args, **kwargs).arguments
    except ValueError:  # a builtin without a signature
        return {"args": args, **kwargs}
    except TypeError:
        return None
    named: dict[str, Any] = {}
    for position, (name, value) in enumerate(bound.items()):
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_KEYWORD:
            named |= {key: item for key, item in value.items() if not is_injected(item)}
        elif position == 0 and args and _is_method_of(function, value):
            continue
        elif not is_injected(value, _annotation_of(parameter, function)):
            named[name] = value
    return named


def _is_method_of(function: Function, value: object) -> bool:
    """Whether the function was defined in the class of `value`, or in `value` if it is a class."""
    defined_in = getattr(function, "__qualname__", "").rpartition(".")[0]
    cls: Any = value if issubclass(type(value), type) else type(value)
    return any(base.__qualname__ == defined_in for base in cls.__mro__)


def _annotation_of(parameter: inspect.Parameter, function: Function) -> object:
    """Resolves one annotation by itself, since another may name what only a type checker sees."""
    if not isinstance(parameter.annotation, str):
        return parameter.annotation
    holder = SimpleNamespace(__annotations__={parameter.name: parameter.annotation})
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    with suppress(Exception):
        return get_type_hints(holder, scope, include_extras=True)[parameter.name]
    return None


class _Runs:
    """The four ways in which to run one function."""

    def __init__(self, function: Function, name: str, preset: Mapping[str, Any]) -> None:
        self._function, self._name, self._preset = function, name, preset

    @contextmanager
    def _run(self, args: Any, kwargs: Any) -> Iterator[ToolExchange | None]:
        provider, outer = active_provider(), _enclosing.get()
        # A tool that calls itself, or its own sync half, runs once.
        is_nested = outer and outer.run.name == self._name and outer.run.ended is None
        if not provider or is_nested or (named := _named(self._function, args, kwargs)) is None:
            yield None
            return
        arguments = {k: v for k, v in named.items() if self._preset.get(k, self) is not v}
        with running_tool(provider, self._name, arguments) as run:
            yield run

    def call(self, args: Any, kwargs: Any) -> Any:
        with ExitStack() as running:
            run = running.enter_context(self._run(args, kwargs))
            if run is None:
                return self._function(*args, **kwargs)
            with _inside(run):
                value = self._function(*args, **kwargs) if run.begin() else None
            if type(value) is CoroutineType:  # The work is still to be done, as after a lambda.
                return _finish(run, value, running.pop_all())
            return run.end(value)

    async def acall(self, args: Any, kwargs: Any) -> Any:
        with self._run(args, kwargs) as run, _inside(run):
            if run is None:
                return await self._function(*args, **kwargs)
            return run.end(await self._function(*args, **kwargs) if await run.abegin() else None)

    def iterate(self, args: Any, kwargs: Any) -> Generator[Any, Any, Any]:
        with self._run(args, kwargs) as run:
            if run is None or run.begin():
                value = yield from self._function(*args, **kwargs)
                return run.end(value) if run else value
            value = run.end(None)
        yield value

    async def aiterate(self, args: Any, kwargs: Any) -> AsyncGenerator[Any, None]:
        with self._run(args, kwargs) as run:
            if run is None or await run.abegin():
                async with aclosing(self._function(*args, **kwargs)) as items:
                    async for item in items:
                        yield item
                if run:
                    run.end(None)
                return
            value = run.end(None)
        yield value


async def _finish(run: ToolExchange, work: Awaitable[Any], running: ExitStack) -> Any:
    with running, _inside(run):
        return run.end(await work)


@contextmanager
def _inside(run: ToolExchange | None) -> Iterator[None]:
    token = _enclosing.set(run or _enclosing.get())
    try:
        yield
    finally:
        with suppress(ValueError):  # a coroutine that the garbage collector closes
            _enclosing.reset(token)


def _wrapped(function: Function, name: str, preset: Mapping[str, Any]) -> Function:
    runs = _Runs(function, name, preset)

    def call(*args: Any, **kwargs: Any) -> Any:
        return runs.call(args, kwargs)

    async def acall(*args: Any, **kwargs: Any) -> Any:
        return await runs.acall(args, kwargs)

    def iterate(*args: Any, **kwargs: Any) -> Any:
        return (yield from runs.iterate(args, kwargs))

    async def aiterate(*args: Any, **kwargs: Any) -> Any:
        async with aclosing(runs.aiterate(args, kwargs)) as items:
            async for item in items:
                yield item

    kinds: dict[Callable[[Any], bool], Function] = {
        inspect.iscoroutinefunction: acall,
        inspect.isgeneratorfunction: iterate,
        inspect.isasyncgenfunction: aiterate,
    }
    wrapper = next((wrapper for fits, wrapper in kinds.items() if fits(function)), call)
    return functools.update_wrapper(wrapper, function)
