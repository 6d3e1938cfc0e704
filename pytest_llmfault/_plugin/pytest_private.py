"""Everything that needs pytest's private names. CI runs it on the oldest and newest pytest."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from _pytest.logging import caplog_handler_key
from _pytest.tmpdir import tmppath_result_key

__tracebackhide__ = True

Runtest = Callable[[], None]


def is_function_scoped(item: Any, name: str) -> bool:
    definitions = item._fixtureinfo.name2fixturedefs.get(name)
    return bool(definitions) and definitions[-1].scope == "function"


def set_up_first(item: Any, name: str) -> None:
    """Requests a fixture ahead of the other function-scoped ones, and after the wider ones."""
    names = [other for other in item.fixturenames if other != name]
    narrow = (index for index, other in enumerate(names) if is_function_scoped(item, other))
    names.insert(next(narrow, len(names)), name)
    item.fixturenames = names  # a new list: parametrized items share the old one


@contextmanager
def replacing_runtest(item: Any, run: Callable[[Runtest], None]) -> Iterator[None]:
    """Has pytest call `run`, which is given the test's own body to call as often as it likes."""
    item.runtest = partial(run, partial(_run_body, item, item.runtest))
    try:
        yield
    finally:
        del item.runtest


def _run_body(item: Any, runtest: Runtest) -> None:
    runtest()
    # A unittest.TestCase notes its failures instead of raising them.
    if noted := vars(item).pop("_excinfo", None):
        raise noted[0].value


def rebuild_function_fixtures(item: Any) -> None:
    """Tears the test down and sets it up again, leaving wider fixtures as they are."""
    item.stash.setdefault(tmppath_result_key, {})  # tmp_path deletes it in each teardown
    state = item.session._setupstate
    state.teardown_exact(item.parent)
    if item.cls is not None:
        vars(item).pop("_instance", None)
        item._obj = None
    item._initrequest()
    _forget_captured_output(item)
    state.setup(item)


def _forget_captured_output(item: Any) -> None:
    """So that a failure shows the output of its own example alone."""
    plugins = item.config.pluginmanager
    if handler := item.stash.get(caplog_handler_key, None):
        handler.clear()
        plugins.get_plugin("logging-plugin").report_handler.clear()
    capture = plugins.get_plugin("capturemanager")
    if capture and capture.is_globally_capturing():
        capture.read_global_capture()


def drop_report_section(item: Any, name: str) -> None:
    item._report_sections[:] = [entry for entry in item._report_sections if entry[1] != name]


def list_warning(item: Any, warning: Warning) -> None:
    path, line, _ = item.reportinfo()
    message = warnings.WarningMessage(warning, type(warning), str(path), (line or 0) + 1, line="")
    item.ihook.pytest_warning_recorded.call_historic(
        kwargs={
            "warning_message": message,
            "when": "runtest",
            "nodeid": item.nodeid,
            "location": None,
        }
    )
