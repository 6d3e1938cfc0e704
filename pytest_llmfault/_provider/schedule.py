"""Scripts and outages: which fault the next request gets."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from pytest_llmfault._model.errors import Inapplicable
from pytest_llmfault._model.events import OutageSpan
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.plans import Script
from pytest_llmfault._model.services import SERVICE
from pytest_llmfault._model.targets import TOOL, Target
from pytest_llmfault._wire import services


@dataclass(slots=True)
class ScheduledFault:
    """One fault of a script or an outage, and how often it has fired."""

    fault: Fault
    target: Target
    drawn: bool = False
    window: tuple[float, float] | None = None  # an outage's start and end
    rate: float = 1
    fired: int = 0
    skipped: bool = False
    healed: list[Target] = field(default_factory=list)  # These parts of the target are healed.

    @property
    def times(self) -> int | None:
        return None if self.window else self.fault.times

    @property
    def is_owed(self) -> bool:
        """Whether it has yet to fire as often as the test said it would."""
        return self.fired < (self.times or 1)

    @property
    def is_spent(self) -> bool:
        return self.skipped or self.fired == self.times

    @property
    def ends_at(self) -> float | None:
        """When it stops by itself: a time, infinity, or None if it stops after a count."""
        if self.window:
            return self.window[1]
        return math.inf if self.times is None else None

    def __str__(self) -> str:
        what = f"the outage of {self.fault!r}" if self.window else repr(self.fault)
        return what if self.target == Target() else f"{what} on {str(self.target)!r}"


class Candidate(NamedTuple):
    """A request or a tool run that a fault could hit."""

    is_covered_by: Callable[[Target], bool]
    why_unfit: Callable[[Fault], str | None]


class Schedule:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._random: random.Random | None = None
        self._outages: list[ScheduledFault] = []
        self._pending: list[ScheduledFault] = []
        self._scripted: list[ScheduledFault] = []
        self._drawn: list[list[ScheduledFault]] = []
        self.spans: list[OutageSpan] = []  # Reports show these, also after they are healed.

    def add_script(self, faults: Sequence[Fault], target: Target, *, drawn: bool = False) -> None:
        entries = [ScheduledFault(fault, _aim(fault, target, drawn), drawn) for fault in faults]
        if drawn:
            self._drawn.append(entries)
        else:
            self._refuse_unreachable(entries)
            self._scripted += entries
        self._pending += entries

    def _refuse_unreachable(self, entries: list[ScheduledFault]) -> None:
        for index, entry in enumerate(entries):
            for earlier in (*self._pending, *entries[:index]):
                lasts = earlier.times is None and not earlier.drawn and not earlier.healed
                is_rival = _family(earlier.target) == _family(entry.target)
                if lasts and is_rival and _covers(earlier.target, entry.target):
                    raise ValueError(
                        f"{entry} can never fire: it comes after {earlier}, and times=None lasts "
                        "until it is healed. Give the earlier fault a count, or call heal() "
                        "between them."
                    )

    def add_outage(
        self, fault: Fault, target: Target, start: float, end: float, rate: float
    ) -> None:
        entry = ScheduledFault(fault, _aim(fault, target), window=(start, end), rate=rate)
        self._outages.append(entry)
        aim = None if entry.target == Target() else str(entry.target)
        self.spans.append(OutageSpan(aim, fault.kind, start, end, rate))
        self._scripted.append(entry)

    def heal(self, target: Target, now: float) -> None:
        for index, span in enumerate(self.spans):
            if span.ended > now and _covers(target, Target.parse(span.target)):
                self.spans[index] = span._replace(ended=now)
        for entries in (self._outages, self._pending, self._scripted):
            entries[:] = [entry for entry in entries if not _covers(target, entry.target)]
        for entry in (*self._outages, *self._pending):
            entry.healed.append(target)

    def take(self, candidate: Candidate, now: float) -> ScheduledFault | None:
        """Fires the entry that is due, if there is one."""
        for entry in self._due(candidate, now):
            reason = candidate.why_unfit(entry.fault)
            if reason is None:
                entry.fired += 1
            elif entry.drawn:
                entry.skipped = entry.times is not None
            elif entry.times is not None or not entry.fired:
                raise Inapplicable(f"{entry} cannot apply here: {reason}.")
            if entry.is_spent:
                self._pending = [other for other in self._pending if other is not entry]
            if reason is None:
                return entry
        return None

    def _due(self, candidate: Candidate, now: float) -> Iterator[ScheduledFault]:
        for entry in (*self._outages, *self._pending):
            if entry.window and not entry.window[0] <= now < entry.window[1]:
                continue
            aimed = candidate.is_covered_by(entry.target)
            if aimed and not any(map(candidate.is_covered_by, entry.healed)) and self._hits(entry):
                yield entry

    def _hits(self, entry: ScheduledFault) -> bool:
        if entry.rate == 1:
            return True
        # Use a separate generator, so that the application's jitter cannot change which requests
        # the outage hits.
        self._random = self._random or random.Random(self._seed)
        return self._random.random() < entry.rate

    def scripted(self) -> list[ScheduledFault]:
        """The entries that the test wrote itself and has not healed."""
        return self._scripted

    def drawn_as_fired(self) -> list[Script]:
        """The drawn scripts, reduced to the faults that fired."""
        scripts = []
        for entries in self._drawn:
            fired = [entry for entry in entries if entry.fired]
            faults = tuple(
                replace(entry.fault, times=entry.fired) if entry.skipped else entry.fault
                for entry in fired
            )
            if faults:
                target = fired[0].target
                scripts.append(Script(faults, None if target == Target() else str(target)))
        return scripts


def _aim(fault: Fault, target: Target, drawn: bool = False) -> Target:
    if target.is_service and not drawn and (reason := services.why_inapplicable(fault)):
        raise ValueError(f"{fault!r} cannot hit {str(target)!r}: {reason}.")
    if target.provider == TOOL or fault.hits_requests:
        return target
    if target != Target():
        raise ValueError(
            f"{fault!r} is a fault of tools, and cannot hit {str(target)!r}. Give it to "
            "llmfault.tool(...), or use target='tool/NAME'."
        )
    return Target(TOOL)


def _family(target: Target) -> str:
    return target.provider if target.provider in (TOOL, SERVICE) else "model"


def _covers(outer: Target, inner: Target) -> bool:
    return outer.provider in ("*", inner.provider) and (
        outer.model == inner.model or fnmatchcase(inner.model, outer.model)
    )
