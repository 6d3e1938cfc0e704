"""Finds the tasks that a socket, a subprocess or a future could wake.

asyncio does not record what a future is waiting for. But whatever is going to complete a future
must refer to it, so following references finds it, whichever library made the connection.
"""

import asyncio
import contextvars
import functools
import gc
import logging
import types
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

Future = asyncio.Future[Any]

# How many references to follow. The longest usual chain is a pipe, its protocol, the process, its
# protocol and a stream reader.
_REACH = 5
# A done callback holds its future itself, or through a task group.
_REACH_OF_CALLBACK = 2
_MOST_OBJECTS = 5000

# Following a reference from an object of these types does not count towards the reach.
_CONTAINERS = (
    *(dict, list, tuple, set, deque, functools.partial, weakref.ref),
    *(types.CellType, types.FunctionType, types.MethodType, types.BuiltinMethodType),
    *(types.CoroutineType, types.GeneratorType, types.AsyncGeneratorType),
)
# Objects of these types refer to nearly everything, so the search stops at them.
_HUBS = (
    *(type, types.ModuleType, types.FrameType, contextvars.Context, logging.Logger),
    *(asyncio.AbstractEventLoop, asyncio.AbstractServer, asyncio.Handle, asyncio.Task),
)


def futures_held_by(roots: Iterable[object], reach: int = _REACH) -> Iterator[Future]:
    """The unfinished futures, other than tasks, that these objects refer to."""
    queue = deque((root, reach) for root in roots)
    seen: dict[int, object] = {}
    while queue and len(seen) < _MOST_OBJECTS:
        item, left = queue.popleft()
        kind = type(item)
        if id(item) in seen or issubclass(kind, _HUBS):
            continue
        seen[id(item)] = item
        if issubclass(kind, asyncio.Future):
            if isinstance(item, asyncio.Future) and not item.done():
                yield item
        elif issubclass(kind, _CONTAINERS):
            queue.extend((referent, left) for referent in _references(item))
        elif left:
            queue.extend((referent, left - 1) for referent in _references(item))


def _references(item: Any) -> Iterator[object]:
    kind = type(item)
    if kind is types.FunctionType:
        found = list(item.__closure__ or ())
        found += (item.__globals__.get(name) for name in item.__code__.co_names)
        # The globals that are functions are code to call, and not state that this function holds.
        found = [value for value in found if type(value) is not types.FunctionType]
    elif kind is weakref.ref:
        found = [item()]
    else:
        found = gc.get_referents(item)[:_MOST_OBJECTS]
    return filter(gc.is_tracked, found)


def woken_by(futures: Iterable[Future], *, relayed: bool = False) -> set[Future]:
    """These futures, and the tasks and futures that await them, directly or indirectly.

    With `relayed`, a woken task is also assumed to complete the futures that it holds. That is true
    of a task that reads a connection and passes each message on.
    """
    found: set[Future] = set()
    pending = list(futures)
    while pending:
        future = pending.pop()
        if future in found:
            continue
        found.add(future)
        for callback in _callbacks(future):
            task = getattr(callback, "__self__", None)
            if issubclass(type(task), asyncio.Task) and task is not None:
                pending.append(task)
            else:
                pending += futures_held_by([callback], _REACH_OF_CALLBACK)
        if relayed and isinstance(future, asyncio.Task):
            pending += futures_held_by([future.get_coro()])
    return found


def has_main_task(futures: Iterable[Future]) -> bool:
    """Whether one of the futures is the one that `run_until_complete` is waiting for."""
    stop = asyncio.base_events._run_until_complete_cb  # type: ignore[attr-defined]
    return any(callback is stop for future in futures for callback in _callbacks(future))


def _callbacks(future: Future) -> list[object]:
    return [callback for callback, _ in future._callbacks or ()]
