"""How tools spoiled a call whose requests may all have succeeded. For `Logged` and the metrics."""

from pytest_llmfault._checks.analysis import Analysis
from pytest_llmfault._checks.analysis.provenance import Served
from pytest_llmfault._checks.specs.tools_jobs import Job, asks_of, episodes, run_has_failed


def calls_with_tool_faults(analysis: Analysis) -> set[int | None]:
    runs = analysis.record.tool_runs
    return analysis.memo(calls_with_tool_faults, lambda: {run.call for run in runs if run.fault})


def early_stop(served: Served, analysis: Analysis) -> str | None:
    """Why a call ended while the model was still asking for tools, if a fault made it."""
    attempts = served.call.attempts
    if not attempts or not asks_of(last := attempts[-1]):
        return None
    # A tool that did not end the call a turn ago is not the one that gives its answer.
    before = {ask.name for attempt in attempts[-2:-1] for ask in asks_of(attempt)}
    is_repeat = before.issuperset(ask.name for ask in asks_of(last))
    if is_repeat and last.fault and last.fault.kind == "tool_loop":
        return "in a tool loop"
    job = analysis.memo(early_stop, lambda: _lost_jobs(analysis)).get(last.number)
    return f"after {job} failed" if job else None


def _lost_jobs(analysis: Analysis) -> dict[int, Job]:
    """Those that a fault made fail for good, by the number of the attempt that asked."""
    return {
        job.turn.number: job
        for episode in episodes(analysis)
        for job in episode.jobs
        if job.turn and job.runs[-1].fault and run_has_failed(job.runs[-1])
        if not any(run.outcome == "ok" for run in job.runs)
    }
