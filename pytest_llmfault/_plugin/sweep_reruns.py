"""Runs a test again under a harness, out of sight of pytest's reports and of any provider."""

import gc
import sys
import warnings
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import pytest

from pytest_llmfault._explore.sweep import Cell, arm
from pytest_llmfault._explore.sweep_stacks import OwnCode, Stacks
from pytest_llmfault._explore.sweep_verdicts import Rerun, TimedOut
from pytest_llmfault._harness.harness import LLMFault
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.project import Project, projects
from pytest_llmfault._plugin import pytest_private
from pytest_llmfault._provider import Provider

__tracebackhide__ = True


@contextmanager
def offline(session: pytest.Session) -> Iterator[None]:
    """Surrounds all reruns, with the fixtures that outlive one: no provider, and no recording."""
    with ExitStack() as exits:
        projects.append(Project(projects[-1].hosts, projects[-1].ignore, record="none"))
        exits.callback(projects.pop)
        projects[-1].root = str(session.config.rootpath)
        _protect_cassettes(exits)
        # In real time, or the threads of a wider fixture would end with its first rerun.
        guard = exits.enter_context(LLMFault(virtual_time=False))
        guard._simulation.abandon()
        try:
            yield
        finally:
            # What faults left unclosed must not be blamed on the session, under `-W error`.
            with warnings.catch_warnings(action="ignore"):
                pytest_private.tear_down_to(session, None)
                gc.collect()


def _protect_cassettes(exits: ExitStack) -> None:
    from vcr.cassette import Cassette
    from vcr.record_mode import RecordMode

    def store(cassette: Any, mode: object) -> None:
        vars(cassette)["record_mode"] = mode

    replay_only = property(lambda _: RecordMode.NONE, store)
    exits.enter_context(mock.patch.object(Cassette, "record_mode", replay_only, create=True))
    exits.enter_context(mock.patch.object(Cassette, "_save", return_value=None))
    # pytest-recording's "rewrite" mode deletes the file before vcrpy is asked.
    if recording := sys.modules.get("pytest_recording._vcr"):
        merge = recording.merge_kwargs

        def merge_kwargs(*args: object) -> dict[str, object]:
            return {**merge(*args), "record_mode": "none"}

        exits.enter_context(mock.patch.object(recording, "merge_kwargs", merge_kwargs))


class Reruns:
    """A plugin that takes over the running of one test."""

    def __init__(self, item: pytest.Function) -> None:
        self._item = item
        functions = [item.function, *pytest_private.fixture_functions(item)]
        self._own = OwnCode(functions, item.path, item.config.rootpath)
        # The node whose fixtures outlive a rerun, and those to fall back on.
        self._keep: list[Any] = [item.parent, item.session, None]
        self._cell: Cell | None = None
        self._delay: float = 0
        self._stacks = Stacks(self._own)
        self._provider: Provider | None = None
        self._raised: list[BaseException] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        item, plugins = self._item, self._item.config.pluginmanager
        pytest_private.set_up_first(item, "llmfault")
        pytest_private.tear_down_to(item.session, item)
        plugins.register(self)
        try:
            with pytest_private.unreported(item):
                yield
        finally:
            plugins.unregister(self)

    def rerun(self, cell: Cell | None, *, delay: float) -> Rerun:
        self._cell, self._delay = cell, delay
        self._stacks, self._raised = Stacks(self._own), []
        self._provider = None
        # Through the hook, so that warning filters and timeouts apply as in the ordinary run.
        self._item.config.hook.pytest_runtest_protocol(item=self._item, nextitem=self._keep[0])
        if self._provider is None:  # a wider fixture failed
            return Rerun(Record(), self._stacks, self._raised, ())
        return Rerun(self._provider.record(), self._stacks, self._raised, self._provider.errors)

    def rebuild_more(self) -> bool:
        if len(self._keep) == 1:
            return False
        del self._keep[0]
        pytest_private.tear_down_to(self._item.session, self._keep[0])
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: Any) -> bool:
        hooks = item.ihook
        with pytest_private.fresh_run(item):
            try:
                if self._phase(hooks.pytest_runtest_setup, item=item):
                    self._phase(hooks.pytest_runtest_call, item=item)
            finally:
                self._phase(hooks.pytest_runtest_teardown, item=item, nextitem=nextitem)
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, Any]:
        value = yield
        if fixturedef.argname == "llmfault" and isinstance(value, LLMFault):
            self._provider = value._simulation.provider
            arm(self._provider, self._stacks, self._cell)
            if self._delay:
                self._provider.clock.advance(self._delay)
        return value

    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        """In a rerun, only subtests make reports."""
        if call.excinfo and not isinstance(call.excinfo.value, pytest.skip.Exception):
            self._raised.append(call.excinfo.value)

    def _phase(self, hook: Any, **arguments: object) -> bool:
        try:
            hook(**arguments)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            is_timeout = isinstance(error, pytest.fail.Exception) and "pytest-timeout" in str(error)
            self._raised.append(TimedOut("pytest-timeout stopped it") if is_timeout else error)
            return False
        return True
