"""Ends the tasks that each instance of a program starts, and that its teardown does not stop.

They would pile up, and poll through every later scenario. A worker that a module starts on first
use must go on, though, since the module will not start another.
"""

import asyncio
import os
from collections.abc import Collection, Hashable
from typing import Any

from pytest_llmfault._model.code import Definition

_ASYNCIO = os.path.dirname(asyncio.__file__)


class LeftoverTasks:
    def __init__(self, per_instance: set[Definition]) -> None:
        """`per_instance` holds the coroutines that each instance is known to start anew."""
        self._per_instance = per_instance
        self._left: dict[asyncio.Task[Any], Hashable] = {}  # each with the scenario that left it

    def add(self, tasks: Collection[asyncio.Task[Any]], scenario: Hashable) -> None:
        """A task belongs to an instance if playing the same scenario again starts a second."""
        self._left = {task: origin for task, origin in self._left.items() if not task.done()}
        earlier = {_definition(task) for task, origin in self._left.items() if origin == scenario}
        self._per_instance.update(filter(None, earlier.intersection(map(_definition, tasks))))
        self._left |= dict.fromkeys(tasks, scenario)
        for task in self._left:
            if _definition(task) in self._per_instance:
                task.cancel()


def _definition(task: asyncio.Task[Any]) -> Definition | None:
    """None for a task that runs Python's own code, such as the `queue.get()` of a `wait_for`."""
    code = getattr(task.get_coro(), "cr_code", None)
    return None if code is None or code.co_filename.startswith(_ASYNCIO) else Definition.of(code)
