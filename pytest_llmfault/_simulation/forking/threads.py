"""A fork has only the thread that made it. This finds the other threads that it would miss."""

import asyncio
import socket
import socketserver
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.thread import _worker
from contextlib import suppress
from types import FrameType
from typing import Any

from pytest_llmfault._clock import is_from_earlier_clock, local_of, outwards, private, top_frames
from pytest_llmfault._provider import Provider

_SERVING = {socket.socket.accept.__code__.co_filename, socketserver.__file__}


def _stacks() -> Iterator[tuple[threading.Thread, list[FrameType]]]:
    frames = top_frames()
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and thread.ident in frames:
            yield thread, outwards(frames[thread.ident])


def missed_threads(provider: Provider) -> list[str]:
    """Describes each thread that runs the application's code, or an event loop.

    A server's thread is left out, since a fork reaches it through its socket. So is a thread that
    an earlier test left behind.
    """
    missed = []
    sources = provider.sources
    for thread, stack in _stacks():
        own = [frame for frame in stack if sources.owners.of_frame(frame).is_the_users]
        site = sources.site_of(own[0]) if own else None
        loops = [
            local_of(frame, "self")
            for frame in stack
            if frame.f_code is asyncio.BaseEventLoop.run_forever.__code__
        ]
        is_server = any(frame.f_code.co_filename in _SERVING for frame in stack)
        if is_server or any(map(_listens, loops)) or is_from_earlier_clock(thread):
            continue
        if (site or loops) and thread is not threading.main_thread():
            where = f"{site.file}:{site.line} in {site.function}" if site else "an event loop"
            missed.append(f"{thread.name} ({where})")
    return missed


def _listens(loop: Any) -> bool:
    for number in list(private(loop, "_selector").get_map()):
        with suppress(OSError), socket.fromfd(number, socket.AF_INET, socket.SOCK_STREAM) as copy:
            if copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                return True
    return False


def executors_with_threads() -> list[ThreadPoolExecutor]:
    workers = (f for _, stack in _stacks() for f in stack if f.f_code is _worker.__code__)
    return [pool for frame in workers if (pool := local_of(frame, "executor_reference")())]


def revive(pool: ThreadPoolExecutor) -> None:
    """Has an executor in a fork start new threads, in place of those that are gone."""
    pool._threads.clear()  # type: ignore[attr-defined]
    pool._idle_semaphore = threading.Semaphore(0)
    pool._work_queue = type(pool._work_queue)()
