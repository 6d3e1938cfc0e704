"""The waits that a retry policy makes."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import final

from pytest_llmfault._model.validation import check_seconds
from pytest_llmfault._specs.spec import as_source, set_fields


@final
@dataclass(frozen=True, repr=False)
class Backoff:
    """The waits of a `Retry`.

    Wait *n*, from 0, is `min(initial * factor**n, max)` times a number in `scale`, plus up to
    `jitter` seconds, and never above `max * scale[1]` or below `min`.
    """

    initial: float
    _: KW_ONLY
    factor: float = 2
    min: float = 0
    max: float | None = None
    jitter: float = 0
    scale: tuple[float, float] = (1, 1)

    def __post_init__(self) -> None:
        check_seconds("initial", self.initial)
        check_seconds("jitter", self.jitter)
        check_seconds("min", self.min)
        _check_number("factor", self.factor, minimum=1)
        if self.max is not None:
            check_seconds("max", self.max)
            for name, least in (("initial", self.initial), ("min", self.min)):
                if self.max < least:
                    raise ValueError(f"max={self.max!r} must be at least {name}={least!r}.")
        if not isinstance(self.scale, tuple | list) or len(self.scale) != 2:
            raise TypeError(f"scale={self.scale!r} must be a pair such as (0.75, 1).")
        _check_number("scale[0]", self.scale[0], minimum=0)
        _check_number("scale[1]", self.scale[1], minimum=self.scale[0])
        set_fields(self, scale=tuple(self.scale))

    def __repr__(self) -> str:
        return as_source(self)


def _check_number(name: str, value: object, *, minimum: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name}={value!r} must be a number.")
    if not minimum <= value < math.inf:
        raise ValueError(f"{name}={value!r} must be a finite number, {minimum} or more.")


def wait_range(backoff: Backoff, n: int) -> tuple[float, float]:
    """The shortest and the longest that wait `n` may be."""
    cap = math.inf if backoff.max is None else backoff.max
    # Growth stops at e**100 so as not to overflow. The 1e-9 keeps a factor of 1 from dividing by 0.
    growth = float(backoff.factor) ** min(n, 100 / math.log(backoff.factor + 1e-9))
    base = min(backoff.initial * growth, cap)
    low, high = backoff.scale
    longest = base * high + backoff.jitter
    longest = longest if backoff.max is None else min(longest, cap * high)
    return max(base * low, backoff.min), max(longest, backoff.min)


def with_jitter_past_the_cap(backoff: Backoff) -> Backoff:
    """Widens `scale` to allow `min(wait, max) + jitter`, rounded up to three decimals."""
    if not backoff.max or not backoff.jitter:
        return backoff
    low, high = backoff.scale
    return replace(
        backoff, scale=(low, math.ceil((high + backoff.jitter / backoff.max) * 1e3) / 1e3)
    )
