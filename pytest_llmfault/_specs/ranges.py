"""A time that a spec states exactly, or as the least and the most that it may be."""

from collections.abc import Sequence

from pytest_llmfault._model.validation import check_seconds

Range = tuple[float, float]
Seconds = float | Range


def checked_seconds(name: str, value: Seconds) -> Seconds:
    """Returns a pair as a tuple, even if it was given as a list."""
    if not isinstance(value, tuple | list):
        check_seconds(name, value)
        return value
    if len(value) != 2:
        raise TypeError(f"{name}={value!r} must be a number of seconds, or a pair (least, most).")
    least, most = value
    check_seconds(f"{name}[0]", least)
    check_seconds(f"{name}[1]", most)
    if most < least:
        raise ValueError(f"{name}={value!r} must have the smaller number first.")
    return least, most


def as_range(value: Seconds) -> Range:
    return value if isinstance(value, tuple) else (value, value)


class SecondsList(tuple[Seconds, ...]):
    """Is hashable, but prints as a list, so that two times are not mistaken for one range."""

    def __repr__(self) -> str:
        return repr(list(self))


def checked_list(name: str, values: Sequence[Seconds]) -> SecondsList:
    if not isinstance(values, tuple | list):
        raise TypeError(f"{name}={values!r} must be a list such as [1, (2, 3)].")
    return SecondsList(checked_seconds(f"{name}[{n}]", each) for n, each in enumerate(values))
