"""Guards against the mistakes in a test that would make it pass whatever the application does."""

from collections.abc import Callable, Coroutine
from dataclasses import fields
from functools import wraps
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

from pytest_llmfault._model.events import Call

__tracebackhide__ = True

P = ParamSpec("P")
T = TypeVar("T")
H = TypeVar("H")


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
    """A copy of the call that refuses `assert llmfault.run(...)`, which would always pass."""
    return _Returned(**_values(call))


def must_be_awaited(
    method: Callable[Concatenate[H, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[H, P], Coroutine[Any, Any, T]]:
    """Fails the test if the method's coroutine is never awaited. Python would only warn."""

    @wraps(method)
    def start(harness: Any, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        coroutine = method(harness, *args, **kwargs)
        harness._active.coroutines.append(coroutine)
        return coroutine

    return start
