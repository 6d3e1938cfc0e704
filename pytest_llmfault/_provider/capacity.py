"""How the healthy provider behaves under `simulate`: its latency and its limits."""

import math
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_llmfault import _wire
from pytest_llmfault._model.catalogue import traits_of
from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.responses import Response
from pytest_llmfault._model.targets import TOOL, Target

_MINUTE = 60
_DIGITS = 9  # Times are rounded to nanoseconds, so that float error never costs a request.


class _Window:
    """What has been spent of a limit in the last minute."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        # Each entry is the time at which an amount is given back, and that amount.
        self._spent: deque[tuple[float, int]] = deque()

    def wait_for(self, amount: int, now: float) -> float:
        """The seconds until `amount` fits."""
        while self._spent and self._spent[0][0] <= now:
            self.used -= self._spent.popleft()[1]
        excess, free_at = self.used + amount - self.limit, now
        for expiry, spent in self._spent:
            if excess <= 0:
                break
            excess, free_at = excess - spent, expiry
        return round(free_at - now, _DIGITS)

    def spend(self, amount: int, now: float) -> None:
        self.used += amount
        self._spent.append((round(now + _MINUTE, _DIGITS), amount))

    def allowance(self, now: float) -> tuple[int, int, float]:
        reset = self._spent[-1][0] - now if self._spent else 0
        return self.limit, self.limit - self.used, reset


class _Bucket:
    """A token bucket: it holds a minute's limit, and refills evenly."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._full_at = 0.0

    def wait_for(self, amount: int, now: float) -> float:
        backlog = max(self._full_at - now, 0)
        # Rounding first keeps float error from counting as one more.
        self.used = math.ceil(round(backlog * self.limit / _MINUTE, 6))
        return max(round(backlog + self._seconds(amount) - _MINUTE, _DIGITS), 0)

    def spend(self, amount: int, now: float) -> None:
        self.used += amount
        self._full_at = max(self._full_at, now) + self._seconds(amount)

    def allowance(self, now: float) -> tuple[int, int, float]:
        return self.limit, max(self.limit - self.used, 0), max(self._full_at - now, 0)

    def _seconds(self, amount: int) -> float:
        """How long `amount` takes to come back."""
        return amount * _MINUTE / self.limit


REFILLS: dict[str, type[_Window | _Bucket]] = {"window": _Window, "continuous": _Bucket}


@dataclass
class _Limits:
    latency: float
    context_window: int | None
    # The key is the kind of fault that exceeding the limit causes.
    windows: dict[str, _Window | _Bucket] = field(default_factory=dict)


class Admission(NamedTuple):
    latency: float = 0
    rejection: Response | None = None
    headers: tuple[tuple[str, str], ...] = ()


UNLIMITED = Admission()


class Capacity:
    def __init__(self) -> None:
        self._limits: dict[Target, _Limits] = {}

    def set(
        self,
        target: Target,
        latency: float,
        rpm: int | None,
        tpm: int | None,
        context_window: int | None,
        refill: str = "window",
    ) -> None:
        if target.provider == TOOL:
            raise ValueError(
                "simulate() is for providers, not tools. To slow tools down, write"
                " outage(faults.latency(seconds), target='tool')."
            )
        rates = {"rate_limit": rpm, "token_rate_limit": tpm}
        windows = {kind: REFILLS[refill](limit) for kind, limit in rates.items() if limit}
        self._limits[target] = _Limits(latency, context_window, windows)

    def admit(self, request: Request, now: float, *, is_scripted: bool) -> Admission:
        """Spends what a request costs, or rejects it. No limit applies if a fault is scripted."""
        if not self._limits:
            return UNLIMITED
        targets = [target for target in self._limits if target.matches(request)]
        targets.sort(key=lambda target: target.specificity, reverse=True)
        closest_first = [self._limits[target] for target in targets]
        latency = next((limits.latency for limits in closest_first if limits.latency), 0)
        if is_scripted:
            return Admission(latency)
        tokens = _wire.estimate_tokens(request)
        size = next(filter(None, (limits.context_window for limits in closest_first)), None)
        if size and (longest := _wire.context_tokens(request)) > size:
            return Admission(rejection=_over(request, "context_overflow", size, 0, longest))
        costs = [
            (kind, window, tokens if "counts_tokens" in traits_of(kind) else 1)
            for limits in closest_first
            for kind, window in limits.windows.items()
        ]
        rejection = _rejection(request, costs, now)
        if rejection is None:
            for _, window, cost in costs:
                window.spend(cost, now)
        left = {kind: window.allowance(now) for kind, window, _ in reversed(costs)}
        headers = _wire.limit_headers(
            request,
            requests=left.get("rate_limit"),
            tokens=left.get("token_rate_limit"),
            wall_now=time.time(),
        )
        return Admission(0 if rejection else latency, rejection, headers)


def _rejection(
    request: Request, costs: list[tuple[str, _Window | _Bucket, int]], now: float
) -> Response | None:
    waits = [window.wait_for(cost, now) for _, window, cost in costs]
    for _, window, cost in costs:
        if cost > window.limit:
            return _over(request, "exceeds_token_limit", window.limit, window.used, cost)
    if not any(waits):
        return None
    kind, window, cost = costs[waits.index(max(waits))]
    return _over(request, kind, window.limit, window.used, cost, math.ceil(max(waits)))


def _over(
    request: Request, kind: str, limit: int, used: int, cost: int, wait: float | None = None
) -> Response:
    return _wire.over_limit(request, kind, limit=limit, used=used, requested=cost, retry_after=wait)
