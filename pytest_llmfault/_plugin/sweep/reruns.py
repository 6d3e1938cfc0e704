"""Runs a test again under a harness, out of sight of pytest's reports and of any provider."""

import gc
import inspect
import warnings
from collections.abc import Callable, Generator, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pytest

from pytest_llmfault._harness.harness import LLMFault, simulation_of
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.targets import Target
from pytest_llmfault._plugin import pytest_private
from pytest_llmfault._plugin.state import IN_USE, name_of
from pytest_llmfault._plugin.sweep.watch import Watched
from pytest_llmfault._subjects.subject import Conditions, OpenWorkspace
from pytest_llmfault._sweep.reruns import RerunnableTest, RunningTest, TimedOut
from pytest_llmfault._sweep.stacks import OwnCode

__tracebackhide__ = True

# A reply takes some time in an ordinary run too, and a test may assert that it did.
_LATENCY = 0.005


def clean_up(session: pytest.Session) -> None:
    # Faults leave resources unclosed, which must not fail the session under `-W error`.
    with warnings.catch_warnings(action="ignore"):
        pytest_private.tear_down_to(session, None)
        gc.collect()


def _family_of(item: pytest.Function) -> Hashable | None:
    """None for a test that has no other cases."""
    if not (callspec := getattr(item, "callspec", None)):
        return None
    # A parameter that a fixture takes may change what no variable shows, such as a mock's replies.
    fixtures = pytest_private.fixture_functions(item)
    taken = {name for function in fixtures for name in inspect.signature(function).parameters}
    indirect = {
        name: index
        for name, index in callspec.indices.items()
        if name in taken or not pytest_private.is_plain_parameter(item, name)
    }
    marks = [mark for mark in item.iter_markers() if mark.name != "parametrize"]
    return item.parent, item.originalname, repr(indirect), repr(marks)


class Reruns(RerunnableTest):
    """A plugin that takes over the running of one test."""

    def __init__(
        self, item: pytest.Function, watched: Watched, on_rerun: Callable[[], None]
    ) -> None:
        functions = [item.function, *pytest_private.fixture_functions(item)]
        own = OwnCode(name_of(item), functions, item.path, item.config.rootpath)
        super().__init__(own, watched.models, _family_of(item))
        # Tracing slows what it follows, so it begins as late as the ordinary run allows.
        self._traces_setup, self._asks_directly = watched.asks_in_setup, watched.asks_directly
        self._on_rerun = on_rerun
        self._was_simulated = IN_USE in item.stash
        self._item = item
        # The first node's fixtures outlive a rerun. `rebuild_more` moves on to the next node.
        self._keep: list[Any] = [item.parent, item.session, None]
        self._files = ExitStack()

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

    def shared_objects(self, conditions: Conditions) -> list[object]:
        return [self._item.session]

    def run(self, running: RunningTest, open_workspace: OpenWorkspace) -> None:
        self._running, self._open_workspace = running, open_workspace
        self._on_rerun()
        # The rerun goes through the hook, so that warning filters and timeouts apply as usual.
        self._item.config.hook.pytest_runtest_protocol(item=self._item, nextitem=self._keep[0])

    def rebuild_more(self) -> bool:
        if len(self._keep) == 1:
            return False
        del self._keep[0]
        pytest_private.tear_down_to(self._item.session, self._keep[0])
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: Any) -> bool:
        hooks = item.ihook
        with pytest_private.fresh_run(item), self._files:
            try:
                if self._phase(hooks.pytest_runtest_setup, item=item):
                    if self._running.tracer and self._asks_directly:
                        self._running.tracer.start_at_request()
                    elif self._running.tracer and not self._traces_setup:
                        self._running.tracer.start()
                    self._phase(hooks.pytest_runtest_call, item=item)
            finally:
                if self._running.tracer:
                    self._running.tracer.stop()
                self._phase(hooks.pytest_runtest_teardown, item=item, nextitem=item.parent)
                self._running.detach()
                try:
                    self._files.close()
                except HarnessError as error:
                    self._running.harness_errors.append(error)
        pytest_private.tear_down_to(item.session, nextitem)
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, Any]:
        if fixturedef.argname == "llmfault":
            # It comes after the wider fixtures, whose files must last as long as they do.
            self._files.enter_context(self._open_workspace())
        value = yield
        if fixturedef.argname == "llmfault" and isinstance(value, LLMFault):
            provider = simulation_of(value).provider
            simulation_of(value).mark_repeated()
            if not self._was_simulated:
                provider.capacity.set(Target(), _LATENCY, None, None, None)
            if self.delay:
                provider.clock.advance(self.delay)
            self._running.attach(provider)
            if self._traces_setup and self._running.tracer:
                self._running.tracer.start()
        return value

    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        """In a rerun, only subtests make reports."""
        if call.excinfo and not isinstance(call.excinfo.value, pytest.skip.Exception):
            self._running.raised.append(call.excinfo.value)

    def _phase(self, hook: Any, **arguments: object) -> bool:
        try:
            hook(**arguments)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            is_timeout = isinstance(error, pytest.fail.Exception) and "pytest-timeout" in str(error)
            self._running.raised.append(
                TimedOut("pytest-timeout stopped it") if is_timeout else error
            )
            return False
        return True
