"""Guards against the slips in a test that would make it pass whatever the application does."""

from collections.abc import Callable, Coroutine
from dataclasses import fields
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, NoReturn, ParamSpec, TypeVar

from pytest_llmfault._model.events import Call

if TYPE_CHECKING:
    from pytest_llmfault._harness.harness import LLMFault

__tracebackhide__ = True

P = ParamSpec("P")
T = TypeVar("T")


class _Returned(Call[Any]):
    __slots__ = ()

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "A Call is neither true nor false, because it may hold an exception: "
            "write llmfault.run(...).result()."
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and _values(self) == _values(other)


_Returned.__name__ = _Returned.__qualname__ = "Call"


def _values(call: Call[Any]) -> dict[str, Any]:
    return {field.name: getattr(call, field.name) for field in fields(Call)}


def for_the_test(call: Call[T]) -> Call[T]:
    """The call, in a form that `assert llmfault.run(...)` cannot take for its result."""
    return _Returned(**_values(call))


def must_be_awaited(
    method: Callable[Concatenate["LLMFault", P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["LLMFault", P], Coroutine[Any, Any, T]]:
    """Python only warns of a coroutine that nobody awaits."""

    @wraps(method)
    def start(harness: "LLMFault", /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        coroutine = method(harness, *args, **kwargs)
        harness._active.coroutines.append(coroutine)
        return coroutine

    return start
