"""Judges what the application returned to a test that does not use `llmfault.run`.

The traced calls are only our reading of where the application begins and ends. A test may retry
around two of them, or share one conversation among several. So they are shown only to the rules
that need nothing but one call's result.
"""

from collections.abc import Collection
from dataclasses import replace

from pytest_llmfault import _specs
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._sweep.reruns import Rerun


class Returns:
    """Applies the default rules to the traced calls, with those of the healthy rerun as control."""

    def __init__(self, healthy: Rerun, ignore: Collection[str]) -> None:
        self._ignore = ignore
        self.control = healthy.record
        self._traced_control = healthy.with_traced_calls()

    def add_second_run(self, second: Rerun) -> None:
        """Makes a second healthy rerun the control's own control, from which noise is learned."""
        self.control = replace(self.control, control=second.record)
        self._traced_control = replace(self._traced_control, control=second.with_traced_calls())

    def judge(self, rerun: Rerun) -> list[Finding]:
        calls = rerun.traced_calls
        if rerun.record.calls or all(call.raised for call in calls):
            return []
        record = replace(rerun.with_traced_calls(), control=self._traced_control)
        # Nothing shows what a whole result looks like, unless the function returned in health.
        known = {call.definition for call in self._traced_control.calls if not call.raised}
        comparable = {call.number for call in calls if call.definition in known}
        findings = _specs.judge(record, (), ignore=self._ignore).findings
        return [each for each in findings if is_about_a_result(each) and each.call in comparable]


def is_about_a_result(finding: Finding) -> bool:
    return _specs.all_rules()[finding.rule].reads_one_result
