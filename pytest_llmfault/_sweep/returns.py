"""Judges what the application returned to a test that does not use `llmfault.run`."""

import copy
import re
import time
from collections.abc import Collection
from dataclasses import replace

from pytest_llmfault import _specs
from pytest_llmfault._analysis.attempts import text_of
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.snapshots import Snapshot
from pytest_llmfault._model.values import Leaf
from pytest_llmfault._specs.defaults.context import ERROR_AS_ANSWER
from pytest_llmfault._specs.defaults.replies import BAD_REPLY_ACCEPTED, DUPLICATED_OUTPUT
from pytest_llmfault._sweep.reruns import Rerun, TracedCall

_ON_RESULTS = {BAD_REPLY_ACCEPTED.id, DUPLICATED_OUTPUT.id, ERROR_AS_ANSWER.id}
_DAY = 86400


class Returns:
    """Compares each call's result with what the same function returned without a fault."""

    def __init__(self, control: Rerun, ignore: Collection[str]) -> None:
        self._healthy, self._ignore = control, ignore
        self._varying: set[str] = set()
        self._control = self.with_calls(control)

    def compare_controls(self, other: Rerun) -> None:
        """What differs between two healthy runs, as a random id does, is no sign of trouble."""
        for one, again in zip(self._healthy.traced_calls, other.traced_calls, strict=False):
            self._varying |= {leaf.path for leaf in _values(one) ^ _values(again)}
        self._control = self.with_calls(self._healthy)

    def judge(self, rerun: Rerun) -> list[Finding]:
        """Applies the rules that need nothing but one call's result."""
        traced = rerun.traced_calls
        if rerun.record.calls or all(each.call.raised for each in traced):
            return []
        record = replace(self.with_calls(rerun), control=self._control)
        healthy = (each.call for each in self._healthy.traced_calls)
        known = {call.definition for call in healthy if not call.raised}

        def is_sure(finding: Finding) -> bool:
            about = traced[finding.call - 1] if finding.call else None
            if not is_about_a_result(finding) or not about or about.call.definition not in known:
                return False
            return finding.rule == DUPLICATED_OUTPUT.id or not self._has_sign(about)

        return list(filter(is_sure, _specs.judge(record, (), ignore=self._ignore).findings))

    def with_calls(self, rerun: Rerun) -> Record:
        """The history, with the traced calls if the test made none through `llmfault.run`."""
        record = rerun.record
        if record.calls:
            return record
        calls = [
            replace(each.call, snapshot=self._steady(each.call.snapshot))
            for each in rerun.traced_calls
        ]
        owned = {attempt.number: attempt for call in calls for attempt in call.attempts}
        attempts = tuple(owned.get(attempt.number, attempt) for attempt in record.attempts)
        return replace(record, attempts=attempts, calls=tuple(calls))

    def _has_sign(self, traced: TracedCall) -> bool:
        call, attempts = traced.call, traced.call.attempts
        alike = (
            each for each in self._healthy.traced_calls if each.call.definition == call.definition
        )
        usual = {sign for each in alike for sign in each.signs}
        replies = [attempt.reply for attempt in attempts if attempt.reply]
        echoes = {*(text_of(a).strip() for a in attempts), *(reply.id for reply in replies)}

        def is_echo(value: object) -> bool:
            return isinstance(value, str) and (value.strip() in echoes or _is_a_time(value))

        new = (sign for sign in traced.signs - usual if sign.path not in self._varying)
        # The result's own strings are the rules' to read.
        returned = {
            leaf.value for leaf in _values(traced) - traced.signs if type(leaf.value) is str
        }
        return any(not is_echo(sign.value) and sign.value not in returned for sign in new)

    def _steady(self, result: Snapshot) -> Snapshot:
        now = time.time()

        def is_steady(leaf: Leaf) -> bool:
            is_time = isinstance(leaf.value, int | float) and abs(leaf.value - now) < _DAY
            return not is_time and (not leaf.path or leaf.path not in self._varying)

        result.release()
        steady = copy.copy(result)
        steady.leaves = tuple(filter(is_steady, result.leaves))
        return steady


def is_about_a_result(finding: Finding) -> bool:
    return finding.rule in _ON_RESULTS


def _values(traced: TracedCall) -> frozenset[Leaf]:
    return traced.signs.union(traced.call.snapshot.leaves)


def _is_a_time(text: str) -> bool:
    return bool(re.match(r"\d{4}-\d\d-\d\d[T ]\d\d:", text))
