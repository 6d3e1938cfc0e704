"""Whether another try may cure a tool's exception. No name in the user's code plays a part."""

from pytest_llmfault._analysis import Analysis, cached
from pytest_llmfault._analysis.tools import agent_runs
from pytest_llmfault._model.code import Raised
from pytest_llmfault._model.events import ToolRun
from pytest_llmfault._model.libraries import library_named

_Failure = tuple[str, str, str]


def is_worth_retrying(run: ToolRun, analysis: Analysis) -> bool:
    """Whether the run failed on a connection or a timeout, or as a retried run of its tool did."""
    if run.raised and _is_a_connection_error(run.raised):
        return True
    return _failure(run) in _retried(analysis)


def _is_a_connection_error(error: Raised) -> bool:
    """A timeout counts as one. The classes that libraries have for both are not Python's own."""
    if error.is_a(ConnectionError, TimeoutError):
        return True
    for qualified_name in error.classes:
        # The module between the package and the class may be private, and move.
        package, name = qualified_name.partition(".")[0], qualified_name.rpartition(".")[2]
        if name in library_named(package).connection_errors:
            return True
    return False


def _failure(run: ToolRun) -> _Failure:
    """An application may tell errors of one class apart, by a status for instance."""
    return run.name, run.raised.classes[0] if run.raised else "", run.error_fingerprint


@cached
def _retried(analysis: Analysis) -> set[_Failure]:
    return {
        _failure(run)
        for agent_run in agent_runs(analysis)
        for use, runs in agent_run.series
        if len(use.tool_calls) <= 1  # Otherwise the next run may serve another tool call.
        for run in runs[:-1]
        if run.outcome == "failed"
    }
