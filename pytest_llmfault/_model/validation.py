"""Argument checks whose messages name the mistake and the nearest valid value."""

import difflib
import functools
import inspect
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar, cast

__tracebackhide__ = True

F = TypeVar("F", bound=Callable[..., Any])

RECORD_MODES = ("none", "once", "new_episodes", "all")


def explains_misuse(make: F) -> F:
    """Wraps a function whose result goes in a marker, so that misuse gets a helpful error."""
    name = f"{make.__module__.rpartition('.')[2]}.{make.__name__}"

    @functools.wraps(make)
    def checked(*args: Any, **kwargs: Any) -> Any:
        # `@pytest.mark.llm_faults(faults.hang)` has a function as its only argument, so pytest
        # takes that function for the decorated test, and marks it. The function then becomes the
        # decorator, and is called here with the real test as its argument.
        if vars(checked).pop("pytestmark", None):
            raise TypeError(f"Call it in the marker: write {name}().")
        try:
            return make(*args, **kwargs)
        except TypeError as error:
            # A deeper traceback means that `make` ran, so the arguments did fit its signature.
            if error.__traceback__ and error.__traceback__.tb_next:
                raise
        parameters = inspect.signature(make).parameters
        for keyword in kwargs.keys() - parameters.keys():
            raise TypeError(f"{name}: {unknown('argument', keyword, parameters)}")
        bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters.values()]
        raise TypeError(f"Wrong arguments: it is {name}{inspect.Signature(bare)}.")

    return cast(F, checked)


def unknown(what: str, name: object, valid: Iterable[str]) -> str:
    """The message for a name that is not among `valid`."""
    choices = sorted(valid)
    if nearest := difflib.get_close_matches(str(name), choices, n=1):
        return f"Unknown {what} {name!r}. Did you mean {nearest[0]!r}?"
    return f"Unknown {what} {name!r}. Choose from: {', '.join(choices)}."


def check_choice(what: str, name: object, valid: Iterable[str]) -> None:
    choices = list(valid)
    if name not in choices:
        raise ValueError(unknown(what, name, choices))


def check_seconds(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name}={value!r} must be a number of seconds.")
    if not 0 <= value < math.inf:
        raise ValueError(f"{name}={value!r} must be a finite number of seconds, 0 or more.")


def check_count(name: str, value: object, *, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name}={value!r} must be a whole number.")
    if value < minimum:
        raise ValueError(f"{name}={value!r} must be {minimum} or more.")


def as_percent(text: str) -> float:
    """Reads the value of a command-line flag."""
    with suppress(ValueError):
        if 0 <= float(text) <= 100:
            return float(text)
    raise ValueError(f"{text!r} must be a number from 0 to 100.")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name}={value!r} must be True or False.")


def check_function(name: str, value: object, purpose: str) -> None:
    if not callable(value):
        raise TypeError(f"{name}={value!r} must be a function {purpose}.")
