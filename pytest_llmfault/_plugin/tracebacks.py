"""Keeps our frames out of the failures that we raise on purpose."""

import contextlib
from collections.abc import Generator
from itertools import dropwhile
from pathlib import Path
from typing import Any

import pytest

from pytest_llmfault._provider.sites import Sources

_PACKAGE = Path(__file__).parents[1]
_DELIBERATE = (AssertionError, TypeError, ValueError)


def without_our_frames(
    item: pytest.Item, excinfo: pytest.ExceptionInfo[BaseException]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Wraps the making of a report."""
    raised_here = Path(excinfo.traceback[-1].path).is_relative_to(_PACKAGE)
    is_deliberate = raised_here and isinstance(excinfo.value, _DELIBERATE)
    if item.config.getoption("fulltrace") or not is_deliberate:
        return (yield)
    sources = Sources(str(item.config.rootpath))

    def is_the_users(entry: Any) -> bool:
        return bool(sources.source_of(str(entry.path))) and not _is_ours(entry)

    if any(map(is_the_users, excinfo.traceback)):
        # The SDK's frames between the user's and ours say nothing about our errors either.
        kept = len(list(dropwhile(lambda e: not is_the_users(e), reversed(excinfo.traceback))))
        last: Any = excinfo.tb
        for _ in range(kept - 1):
            last = last.tb_next
        last.tb_next = None  # pytest follows these links again when it filters the traceback.
        excinfo.traceback = excinfo.traceback[:kept]
        return (yield)
    # The error arose outside the test's body, so every frame is ours, pytest's or Hypothesis's.
    report = yield
    if report.failed:
        shown: Any = excinfo.getrepr(
            style="short", tbfilter=lambda info: info.traceback.filter(is_the_users)
        )
        shown.reprtraceback.extraline = None
        report.longrepr = shown
    return report


def _is_ours(entry: Any) -> bool:
    file = str(entry.path)
    return file in ("<string>", contextlib.__file__) or Path(file).is_relative_to(_PACKAGE)
