"""Tells whether a healthy call does anything with its replies that the audit can see."""

from collections.abc import Sequence

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._explorer.explorer import Explorer
from pytest_llmfault._model.scenarios import Ask, Scenario
from pytest_llmfault._subjects.program import finish

_WARNING = (
    "With no fault, no reply was seen to reach the result, and no file was written. The call may "
    "end before its real work, which would then not be audited. If so, give a --prompt or a "
    "--reply that leads there."
)


def warnings_for(explorer: Explorer, prompts: Sequence[str]) -> list[str]:
    """Empty if any prompt gets a reply through. The survey refuses a call that does not work."""
    has_asked_a_model = False
    for prompt in prompts:
        record = finish(explorer.observe(Scenario((Ask(prompt),)))).record
        if record.failed_assertion or not record.calls or record.calls[-1].raised:
            return []
        if any(traced.fresh or traced.reused for traced in Analysis(record).provenance):
            return []
        has_asked_a_model |= bool(record.attempts)
    if explorer.executor.subject.learned.changes_files or not has_asked_a_model:
        return []
    return [_WARNING]
