"""Whether a tool's exception is one that another try may cure. No name plays a part."""

from pytest_llmfault._analysis import Analysis, cached
from pytest_llmfault._analysis.tools import episodes
from pytest_llmfault._model.events import ToolRun

_Failure = tuple[str, str, str]

_HTTPX = ("NetworkError", "TimeoutException")
# The classes for a failed connection or a timeout. Those of libraries do not derive from Python's.
_FAMILIES = {
    "builtins": ("ConnectionError", "TimeoutError"),
    "aiohttp": ("ClientConnectionError",),
    "anthropic": ("APIConnectionError",),
    "botocore": ("ConnectionError", "ConnectionClosedError", "ReadTimeoutError"),
    "httpcore": _HTTPX,
    "httpcore2": _HTTPX,
    "httpx": _HTTPX,
    "httpx2": _HTTPX,
    "openai": ("APIConnectionError",),
    "redis": ("ConnectionError", "TimeoutError"),
    "requests": ("ConnectionError", "Timeout"),
    "urllib3": ("TimeoutError",),
}
_CONNECTION_ERRORS = {(package, name) for package, names in _FAMILIES.items() for name in names}


def is_worth_retrying(run: ToolRun, analysis: Analysis) -> bool:
    """Whether the run failed on a connection or a timeout, or as a retried run of its tool did."""
    if run.raised and not _CONNECTION_ERRORS.isdisjoint(map(_public_name, run.raised.classes)):
        return True
    return _failure(run) in _retried(analysis)


def _public_name(qualified: str) -> tuple[str, str]:
    """The package and the name of a class. The module between them may be private, and move."""
    return qualified.partition(".")[0], qualified.rpartition(".")[2]


def _failure(run: ToolRun) -> _Failure:
    """An application may tell errors of one class apart, by a status for instance."""
    return run.name, run.raised.classes[0] if run.raised else "", run.error_fingerprint


@cached
def _retried(analysis: Analysis) -> set[_Failure]:
    return {
        _failure(run)
        for episode in episodes(analysis)
        for use, runs in episode.series
        if len(use.tool_calls) <= 1  # Otherwise the next run may serve another tool call.
        for run in runs[:-1]
        if run.outcome == "failed"
    }
