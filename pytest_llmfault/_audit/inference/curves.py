"""Finds the `Backoff` that describes a series of waits."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from pytest_llmfault._audit.inference.limits import digits, round_off
from pytest_llmfault._specs.backoff import Backoff, wait_range, with_jitter_past_the_cap

# Each pair holds the shortest and the longest that one wait can be.
Ranges = Sequence[tuple[float, float]]

_TOLERANCE = 5e-4
_USUAL_FACTORS = (2, 1, 1.5, 3, 4)


def exact_curve(ranges: Ranges) -> Backoff | None:
    """Returns the simplest backoff that has exactly these ranges."""
    fitting = (
        curve
        for curve in _candidates(ranges)
        if all(
            math.dist(wait_range(curve, n), wanted) < _TOLERANCE for n, wanted in enumerate(ranges)
        )
    )
    return min(fitting, key=_complexity, default=None)


def curve_with_late_jitter(ranges: Ranges) -> Backoff | None:
    """Fits waits that get the same jitter added after the cap, which no backoff has exactly."""
    jitter = round_off(ranges[0][1] - ranges[0][0])
    if any(abs(high - low - jitter) > _TOLERANCE for low, high in ranges):
        return None
    plain = exact_curve([(low, low) for low, _ in ranges])
    if plain is None or plain.min:
        return None
    return with_jitter_past_the_cap(replace(plain, jitter=jitter))


def _complexity(curve: Backoff) -> tuple[int, int]:
    """Counts the curve's bounds, and then the digits in the arguments that are not defaults."""
    numbers = [curve.initial, curve.min, curve.max or 0, curve.jitter]
    numbers += [end for end in curve.scale if end != 1]
    if curve.factor != 2:
        numbers.append(curve.factor)
    bounds = [bound for bound in (curve.min, curve.max) if bound]
    return len(bounds), sum(digits(number) for number in numbers if number)


def _candidates(ranges: Ranges) -> Iterator[Backoff]:
    lows, highs = zip(*ranges, strict=True)
    for bases, jitter, scale in _spreads(lows, highs):
        ratios = (round_off(b / a) for a, b in itertools.pairwise(bases) if 0 < a < b)
        for factor in dict.fromkeys((2, 1, *ratios)):
            # Only the first 20 waits suggest an initial one, which bounds the search.
            unscaled = (base / factor**n for n, base in enumerate(bases[:20]))
            initials = dict.fromkeys(round_off(each, n) for each in unscaled for n in (3, 6))
            floors, caps = (0, round_off(lows[0])), (None, round_off(highs[-1] / scale[1]))
            for initial, floor, cap in itertools.product(initials, floors, caps):
                with suppress(ValueError):  # Backoff refuses a cap below the first wait.
                    yield Backoff(
                        initial, factor=factor, min=floor, max=cap, jitter=jitter, scale=scale
                    )


def _spreads(
    lows: Sequence[float], highs: Sequence[float]
) -> Iterator[tuple[Sequence[float], float, tuple[float, float]]]:
    """Yields each way to read the ranges as plain waits, a jitter and a scale."""
    yield lows, round_off(max(high - low for low, high in zip(lows, highs, strict=True))), (1, 1)
    yield highs, 0, (0, 1)
    middles = [(low + high) / 2 for low, high in zip(lows, highs, strict=True)]
    for bases in (highs, middles, lows):
        if bases[-1] > _TOLERANCE:
            scale = (round_off(lows[-1] / bases[-1]), round_off(highs[-1] / bases[-1]))
            yield bases, 0, scale


def enclosing_curve(ranges: Ranges) -> Backoff:
    """Returns the narrowest backoff with a usual factor whose ranges hold these."""

    def width(curve: Backoff) -> float:
        return sum(high - low for low, high in (wait_range(curve, n) for n in range(len(ranges))))

    return min(_enclosures(ranges), key=width)


def _enclosures(ranges: Ranges) -> Iterator[Backoff]:
    for factor, capped_at in itertools.product(_USUAL_FACTORS, reversed(range(len(ranges)))):
        growth = [factor ** min(n, capped_at) for n in range(len(ranges))]
        least = min(low / grown for (low, _), grown in zip(ranges, growth, strict=True))
        most = _up(max(high / grown for (_, high), grown in zip(ranges, growth, strict=True)))
        is_capped = capped_at < len(ranges) - 1
        cap = _up(most * growth[-1]) if is_capped else None
        # The low end gets 1% of slack against rounding.
        yield Backoff(most, factor=factor, max=cap, scale=(_down(least / most * 0.99), 1))
        if not is_capped:
            initial = _down(least)
            jitter = max(high - initial * g for (_, high), g in zip(ranges, growth, strict=True))
            yield Backoff(initial, factor=factor, jitter=_up(jitter))


def _up(value: float) -> float:
    return round_off(math.ceil(value * 100) / 100)


def _down(value: float) -> float:
    return round_off(math.floor(value * 100) / 100)
