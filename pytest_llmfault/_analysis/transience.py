"""Whether a tool's exception is one that another try may cure. No name plays a part."""

import sys
from collections.abc import Iterator

from pytest_llmfault._analysis import Analysis, cached
from pytest_llmfault._analysis.tools import episodes
from pytest_llmfault._model.events import ToolRun
from pytest_llmfault._safety.showing import fingerprint

_Failure = tuple[str, type, str]

_HTTPX = ("NetworkError", "TimeoutException")
# These libraries' classes for a failed connection or a timeout do not derive from Python's.
_FAMILIES = {
    "aiohttp": ("ClientConnectionError",),
    "anthropic": ("APIConnectionError",),
    "botocore.exceptions": ("ConnectionError", "ConnectionClosedError", "ReadTimeoutError"),
    "httpcore": _HTTPX,
    "httpcore2": _HTTPX,
    "httpx": _HTTPX,
    "httpx2": _HTTPX,
    "openai": ("APIConnectionError",),
    "redis.exceptions": ("ConnectionError", "TimeoutError"),
    "requests.exceptions": ("ConnectionError", "Timeout"),
    "urllib3.exceptions": ("TimeoutError",),
}


def is_worth_retrying(run: ToolRun, analysis: Analysis) -> bool:
    """Whether the run failed on a connection or a timeout, or as a retried run of its tool did."""
    families = (ConnectionError, TimeoutError, *_families())
    return isinstance(run.error, families) or _failure(run) in _retried(analysis)


def _families() -> Iterator[type]:
    # No exception can come from a library that has not been imported.
    for module, names in _FAMILIES.items():
        classes = (getattr(sys.modules.get(module), name, None) for name in names)
        yield from (each for each in classes if isinstance(each, type))


def _failure(run: ToolRun) -> _Failure:
    """An application may tell errors of one class apart, by a status for instance."""
    error = run.error
    return run.name, type(error), "" if error is None else fingerprint((error.args, vars(error)))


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
