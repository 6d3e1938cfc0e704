"""The files that the processes of one command share, as each is forked after the last has ended."""

import json
import os
import socket
import sys
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NoReturn, Self

from pytest_llmfault._workspace import overlay
from pytest_llmfault._workspace.process import is_overlaid, process, use_overlay
from pytest_llmfault._workspace.workspace import Workspace

__tracebackhide__ = True

_MOST_DESCRIPTORS, _LONGEST_MESSAGE = 16, 1 << 16
_NAMESPACES = ("user", "mnt", "net")  # The first gives the right to enter the others.


class CommandFiles:
    """Use it as a context manager inside a workspace, which undoes what the forks change.

    If this process has no overlay, the forks get one that they share, where the kernel allows it.
    A helper process mounts it and exits. It lasts as long as we hold its namespace open.
    """

    def __init__(
        self, sockets: Callable[[], Collection[str]], *, own_network: bool = False
    ) -> None:
        """`sockets` gives the paths of the Unix sockets that must stay reachable.

        With `own_network`, an overlay that is made here comes with a network that leads nowhere.
        """
        self._wants_network = own_network
        self.unbound_socket: socket.socket | None = None  # in that network
        self._sockets = sockets
        self._namespaces: list[int] = []
        self._upper_folders: dict[str, int] = {}

    def __enter__(self) -> Self:
        self._workspace = Workspace.innermost()
        self._workspace.prepare_for_forks()
        self.is_private = is_overlaid()  # whether a subprocess's changes vanish too
        if not self.is_private and sys.platform == "linux":
            self._mount_in_helper()
        return self

    def __exit__(self, *_: object) -> None:
        if self.unbound_socket:
            self.unbound_socket.close()
        for descriptor in (*self._namespaces, *self._upper_folders.values()):
            os.close(descriptor)

    def enter_in_fork(self) -> None:
        """Call this first, while the fork has only one thread."""
        self._workspace.enter_in_fork()
        if self._upper_folders:
            overlay.join(self._namespaces)
            process.adopt_overlays(self._upper_folders)

    def _mount_in_helper(self) -> None:
        ours, helpers = socket.socketpair()
        with ours:
            with helpers, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                if (pid := os.fork()) == 0:
                    self._mount_and_send(helpers)
            try:
                message, descriptors, *_ = socket.recv_fds(
                    ours, _LONGEST_MESSAGE, _MOST_DESCRIPTORS
                )
            finally:
                os.waitpid(pid, 0)
        if message:
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            folders, has_network = json.loads(message)
            if has_network:
                self.unbound_socket = socket.socket(fileno=descriptors.pop())
            self._upper_folders = dict(zip(folders, descriptors, strict=False))
            self._namespaces = descriptors[len(folders) :]
            self.is_private = True

    def _mount_and_send(self, parent: socket.socket) -> NoReturn:
        try:
            with suppress(OSError):
                paths = [f"/proc/self/ns/{name}" for name in _NAMESPACES]
                before = {path: os.readlink(path) for path in paths}
                self._workspace.enter_in_fork()
                use_overlay(self._sockets())
                if is_overlaid():
                    uppers = process.upper_folders
                    has_network = self._wants_network and overlay.leave_network()
                    new = [os.open(p, os.O_RDONLY) for p in paths if os.readlink(p) != before[p]]
                    if has_network:
                        new.append(socket.socket().detach())
                    message = json.dumps([list(uppers), has_network]).encode()
                    socket.send_fds(parent, [message], [*uppers.values(), *new])
        finally:
            os._exit(0)
