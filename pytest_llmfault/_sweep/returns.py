"""Judges what the application returned to a test that does not use `llmfault.run`."""

import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

from pytest_llmfault import _specs
from pytest_llmfault._analysis.attempts import text_of
from pytest_llmfault._model.events import Attempt, Call, Record
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.values import Leaf
from pytest_llmfault._specs.defaults.context import ERROR_AS_ANSWER
from pytest_llmfault._specs.defaults.replies import BAD_REPLY_ACCEPTED, DUPLICATED_OUTPUT
from pytest_llmfault._sweep.stacks import ITERATION
from pytest_llmfault._sweep.tracing import Entry, Trace

_ON_RESULTS = {BAD_REPLY_ACCEPTED.id, DUPLICATED_OUTPUT.id, ERROR_AS_ANSWER.id}
_DAY = 86400


def asking_entries(record: Record, trace: Trace) -> dict[Entry, list[Attempt]]:
    """The calls that got a reply and have ended. One step of an iterator is no whole result."""
    found = defaultdict(list)
    for attempt in record.attempts:
        entry = trace.reader_of(attempt)
        if entry and entry.snapshot and entry.code.co_name not in ITERATION:
            found[entry].append(attempt)
    return dict(sorted(found.items(), key=lambda pair: pair[0].start_order))


class Returns:
    """Compares each call's result with what the same function returned without a fault."""

    def __init__(self, control: Record, trace: Trace, ignore: Collection[str]) -> None:
        self._record, self._ignore = control, ignore
        self._healthy = asking_entries(control, trace)
        self._varying: set[str] = set()
        self._control = self._with_calls(control, self._healthy)

    def compare_controls(self, record: Record, trace: Trace) -> None:
        """What differs between two healthy runs, as a random id does, is no sign of trouble."""
        for one, other in zip(self._healthy, asking_entries(record, trace), strict=False):
            self._varying |= {leaf.path for leaf in _values(one) ^ _values(other)}
        self._control = self._with_calls(self._record, self._healthy)

    def judge(self, record: Record, trace: Trace) -> tuple[Record, list[Finding]]:
        """Gives the history with its calls, and the breaches of the rules on results."""
        asking = asking_entries(record, trace)
        if record.calls or all(entry.error for entry in asking):
            return record, []
        record = replace(self._with_calls(record, asking), control=self._control)
        entries, known = list(asking), {entry.code for entry in self._healthy if not entry.error}

        def is_sure(breach: Finding) -> bool:
            entry = entries[breach.call - 1] if breach.call else None
            if breach.rule not in _ON_RESULTS or entry is None or entry.code not in known:
                return False
            return breach.rule == DUPLICATED_OUTPUT.id or not self._has_sign(entry, asking[entry])

        return record, list(filter(is_sure, _specs.judge(record, (), ignore=self._ignore).findings))

    def _has_sign(self, entry: Entry, attempts: list[Attempt]) -> bool:
        usual = {sign for each in self._healthy if each.code is entry.code for sign in each.signs}
        replies = [attempt.reply for attempt in attempts if attempt.reply]
        echoes = {*(text_of(a).strip() for a in attempts), *(reply.id for reply in replies)}

        def is_echo(value: object) -> bool:
            return isinstance(value, str) and (value.strip() in echoes or _is_a_time(value))

        new = (sign for sign in entry.signs - usual if sign.path not in self._varying)
        # The result's own strings are the rules' to read.
        returned = {leaf.value for leaf in _values(entry) - entry.signs if type(leaf.value) is str}
        return any(not is_echo(sign.value) and sign.value not in returned for sign in new)

    def _with_calls(self, record: Record, asking: dict[Entry, list[Attempt]]) -> Record:
        if record.calls:
            return record
        calls = [self._call(n, *pair) for n, pair in enumerate(asking.items(), 1)]
        owned = {attempt.number: attempt for call in calls for attempt in call.attempts}
        attempts = tuple(owned.get(attempt.number, attempt) for attempt in record.attempts)
        return replace(record, attempts=attempts, calls=tuple(calls))

    def _call(self, number: int, entry: Entry, attempts: list[Attempt]) -> Call[Any]:
        assert entry.snapshot
        return Call(
            number=number,
            name=entry.code.co_qualname,
            args=tuple(each for each in entry.arguments if type(each) is str),
            started=entry.started,
            ended=entry.ended,
            error=entry.error,
            value=entry.value,
            attempts=[replace(attempt, call=number) for attempt in attempts],
            start_order=entry.start_order,
            end_order=int(entry.end_order),
            snapshot=replace(entry.snapshot, leaves=tuple(self._steady(entry.snapshot.leaves))),
        )

    def _steady(self, leaves: Iterable[Leaf]) -> Iterator[Leaf]:
        now = time.time()
        for leaf in leaves:
            is_time = isinstance(leaf.value, int | float) and abs(leaf.value - now) < _DAY
            if not is_time and (not leaf.path or leaf.path not in self._varying):
                yield leaf


def _values(entry: Entry) -> frozenset[Leaf]:
    return entry.signs.union(entry.snapshot.leaves if entry.snapshot else ())


def _is_a_time(text: str) -> bool:
    return bool(re.match(r"\d{4}-\d\d-\d\d[T ]\d\d:", text))
