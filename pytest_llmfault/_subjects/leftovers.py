"""Ends the tasks that each instance of a program starts, and that its teardown does not stop.

They would pile up, and poll through every later scenario. A worker that a module starts on first
use must go on, though, since the module will not start another. So must a task that is going to
end by itself, which may have yet to give back a permit.
"""

import asyncio
import os
from collections import defaultdict
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

from pytest_llmfault._model.code import Definition
from pytest_llmfault._provider.sites import origins

# A task that lives through so many simulated seconds of later scenarios is taken never to end.
_ENDLESS_AFTER = 80
_ASYNCIO = os.path.dirname(asyncio.__file__)


class _Group(NamedTuple):
    """The tasks of one kind that one scenario has left."""

    kind: Hashable
    scenario: Hashable
    tasks: list[asyncio.Task[Any]]
    left_at: float


class LeftoverTasks:
    def __init__(self, per_instance: dict[Hashable, int]) -> None:
        """`per_instance` says how many endless tasks of each kind every instance starts."""
        self._per_instance = per_instance
        self._groups: list[_Group] = []
        self._repeated: dict[Hashable, int] = {}  # the same, whether or not they are endless
        self._seconds = 0.0

    def add(self, tasks: Collection[asyncio.Task[Any]], scenario: Hashable, seconds: float) -> None:
        """Tasks belong to an instance if playing the same scenario again starts more of them."""
        self._seconds += seconds
        self._groups = [group for group in self._groups if not all(t.done() for t in group.tasks)]
        by_kind = defaultdict(list)
        for task in tasks:
            if kind := _kind_of(task):
                by_kind[kind].append(task)
        for group in self._groups:
            if group.scenario == scenario and group.kind in by_kind:
                self._repeated.setdefault(group.kind, len(by_kind[group.kind]))
            if group.kind in self._repeated and self._seconds - group.left_at >= _ENDLESS_AFTER:
                self._per_instance[group.kind] = self._repeated[group.kind]
        for kind, alike in by_kind.items():
            self._groups.append(_Group(kind, scenario, alike, self._seconds))
        for group in self._groups:
            # A larger group holds a module's task too, and nothing tells which that is.
            if len(group.tasks) <= self._per_instance.get(group.kind, 0):
                for task in group.tasks:
                    task.cancel()


def _kind_of(task: asyncio.Task[Any]) -> Hashable:
    """Its coroutine and the lines that started it.

    None for asyncio's own, such as the `queue.get()` of a `wait_for`, which ends with its owner.
    """
    code = getattr(task.get_coro(), "cr_code", None)
    if code is None or code.co_filename.startswith(_ASYNCIO):
        return None
    return Definition.of(code), origins.get(task)
