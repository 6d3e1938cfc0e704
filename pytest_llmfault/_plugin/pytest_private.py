"""Everything that needs pytest's private names. CI runs it on the oldest and newest pytest."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import _pytest

from pytest_llmfault._clock import private

__tracebackhide__ = True

Runtest = Callable[[], None]


def is_function_scoped(item: Any, name: str) -> bool:
    definitions = private(item, "_fixtureinfo.name2fixturedefs").get(name)
    return bool(definitions) and definitions[-1].scope == "function"


def is_plain_parameter(item: Any, name: str) -> bool:
    """Whether `parametrize` hands the value over itself, with no fixture of the user's."""
    definitions = private(item, "_fixtureinfo.name2fixturedefs").get(name)
    return bool(definitions) and definitions[-1].func.__module__ == "_pytest.python"


def set_up_first(item: Any, name: str) -> None:
    """Requests a fixture ahead of the other function-scoped ones, and after the wider ones."""
    names = [other for other in item.fixturenames if other != name]
    narrow = (index for index, other in enumerate(names) if is_function_scoped(item, other))
    names.insert(next(narrow, len(names)), name)
    item.fixturenames = names  # It must be a new list, as parametrized items share the old one.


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
    # A unittest.TestCase records its failures on the item instead of raising them.
    if noted := vars(item).pop("_excinfo", None):
        raise noted[0].value


def rebuild_function_fixtures(item: Any) -> None:
    """Tears the test down and sets it up again, leaving wider fixtures as they are."""
    _keep_tmp_path_working(item)
    state = private(item.session, "_setupstate")
    state.teardown_exact(item.parent)
    _reset(item)
    forget_captured_output(item)
    state.setup(item)


def _keep_tmp_path_working(item: Any) -> None:
    # tmp_path deletes this entry in each teardown.
    item.stash.setdefault(private(_pytest, "tmpdir.tmppath_result_key"), {})


def _reset(item: Any) -> None:
    if item.cls is not None:
        vars(item).pop("_instance", None)
        item._obj = None
    private(item, "_initrequest")()


def forget_captured_output(item: Any) -> None:
    """Drops the captured output and logs, so that a failure shows only its own example's."""
    plugins = item.config.pluginmanager
    if handler := item.stash.get(private(_pytest, "logging.caplog_handler_key"), None):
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


def fixture_functions(item: Any) -> list[Callable[..., object]]:
    return [
        definition.func
        for stack in private(item, "_fixtureinfo.name2fixturedefs").values()
        for definition in stack
    ]


def tear_down_to(session: Any, keep: Any) -> None:
    """Tears down the fixtures that `keep` does not share.

    Errors are ignored, because the test's ordinary run has reported them already.
    """
    with suppress(Exception, BaseExceptionGroup, private(_pytest, "outcomes.OutcomeException")):
        session._setupstate.teardown_exact(keep)


@contextmanager
def fresh_run(item: Any) -> Iterator[None]:
    """Makes a finished test ready to be set up again, and then drops what that run kept."""
    _keep_tmp_path_working(item)
    _reset(item)
    sections, properties = len(item._report_sections), len(item.user_properties)
    try:
        yield
    finally:
        del item._report_sections[sections:], item.user_properties[properties:]
        vars(item).pop("_excinfo", None)
        item._request, item.funcargs = False, None


class _Mute:
    def __call__(self, **_: object) -> None:
        pass

    call_historic = __call__


class _Unreported:
    pytest_runtest_logreport = pytest_exception_interact = pytest_warning_recorded = _Mute()

    def __init__(self, hooks: Any) -> None:
        self._hooks = hooks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._hooks, name)


@contextmanager
def unreported(item: Any) -> Iterator[None]:
    """Keeps the subtests and warnings of a test's reruns from the terminal and the debugger."""
    session = item.session
    hooks_for = session.gethookproxy
    session.gethookproxy = lambda path: _Unreported(hooks_for(path))
    try:
        yield
    finally:
        del session.gethookproxy


def log_late_report(item: Any, report: Any) -> None:
    """Logs a report after the last test. An xdist worker's own hook would refuse it."""
    config = item.config
    for plugin in config.pluginmanager.get_plugins():
        if type(plugin).__name__ == "WorkerInteractor":
            data = config.hook.pytest_report_to_serializable(config=config, report=report)
            data.update(
                item_index=plugin.item_index,
                worker_id=plugin.workerid,
                testrun_uid=plugin.testrunuid,
            )
            plugin.sendevent("testreport", data=data)
            return
    item.ihook.pytest_runtest_logreport(report=report)
