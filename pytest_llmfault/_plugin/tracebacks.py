"""Shows a failure that we raised outside the test's body as its message alone."""

from pathlib import Path
from typing import Any

import pytest

from pytest_llmfault._provider.sites import is_application

_PACKAGE = Path(__file__).parents[1]
_DELIBERATE = (AssertionError, TypeError, ValueError)


def simplify(
    item: pytest.Item, excinfo: pytest.ExceptionInfo[BaseException], report: pytest.TestReport
) -> None:
    if item.config.getoption("fulltrace") or not isinstance(excinfo.value, _DELIBERATE):
        return
    files = [str(entry.path) for entry in excinfo.traceback]
    if not Path(files[-1]).is_relative_to(_PACKAGE) or any(map(is_application, files)):
        return
    # Any other frame is pytest's, Hypothesis's or contextlib's. A cause keeps its own frames.
    shown: Any = excinfo.getrepr(
        style="short",
        tbfilter=lambda info: info.traceback.filter(lambda entry: is_application(str(entry.path))),
    )
    shown.reprtraceback.extraline = None
    report.longrepr = shown
