"""Accepts connections, and gives each a thread."""

import ipaddress
import selectors
import socket
import threading
from contextlib import suppress
from typing import Self

from pytest_llmfault._clock import real_sleep
from pytest_llmfault._provider import Provider
from pytest_llmfault._provider.sites import origins
from pytest_llmfault._transports.server.connection import Connection
from pytest_llmfault._transports.server.handler import Handler

LOOPBACK = "127.0.0.1"
_PAUSE_WHEN_FULL = 0.05


class Server:
    """Binds at once, and serves while it is entered. Port 0 is any free port.

    It uses threads and plain sockets, because a test may have frozen or replaced asyncio's clock.
    """

    def __init__(
        self,
        provider: Provider,
        host: str = LOOPBACK,
        port: int = 0,
        unbound: socket.socket | None = None,
        shows_port: bool = True,
    ) -> None:
        """`unbound` is a socket to listen on, if it must belong to another network.

        Without `shows_port` the history leaves the port out, so that it is alike in every run.
        """
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        if unbound:
            unbound.bind((host, port))
            unbound.listen(socket.SOMAXCONN)
        self._listener = unbound or socket.create_server(
            (host, port), family=family, backlog=socket.SOMAXCONN
        )
        self._listener.setblocking(False)
        bound, port = self._listener.getsockname()[:2]
        address = ipaddress.ip_address(bound)
        self.is_loopback = address.is_loopback
        if address.is_unspecified:
            bound = "::1" if address.version == 6 else LOOPBACK
        own = f"[{bound}]:{port}" if address.version == 6 else f"{bound}:{port}"
        self.url = f"http://{own}"
        self._names = {own, f"localhost:{port}"}
        self._provider = provider
        self._handler = Handler(provider, own if shows_port else bound)
        # A byte sent on one end, and never read, wakes every thread that watches the other.
        self._stopper, self._stop = socket.socketpair()
        self._acceptor = threading.Thread(target=self._accept, name="llmfault-server", daemon=True)
        self._workers: list[threading.Thread] = []

    def __enter__(self) -> Self:
        self._provider.listening |= self._names
        self._acceptor.start()
        origins.pop(self._acceptor, None)  # The line that starts a server sends no request.
        return self

    def __exit__(self, *exc_info: object) -> None:
        # Send a byte, since a close would go unseen while a forked child holds a copy of the
        # socket.
        self._stopper.send(b"!")
        self._acceptor.join()
        self._listener.close()
        for worker in self._workers:
            worker.join()
        self._stop.close()
        self._stopper.close()
        # Our names stay known to the provider: a late request must be refused, not answered.

    def _accept(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            selector.register(self._stop, selectors.EVENT_READ)
            while all(key.fileobj is not self._stop for key, _ in selector.select()):
                try:
                    self._start_worker(self._listener.accept()[0])
                # We are out of descriptors or threads, until a client leaves.
                except (OSError, RuntimeError):
                    real_sleep(_PAUSE_WHEN_FULL)

    def _start_worker(self, client: socket.socket) -> None:
        worker = threading.Thread(
            target=self._work, args=(client,), name="llmfault-connection", daemon=True
        )
        worker.start()
        self._workers = [*filter(threading.Thread.is_alive, self._workers), worker]

    def _work(self, client: socket.socket) -> None:
        with client, suppress(OSError):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with Connection(client, self._stop) as connection:
                self._handler.serve(connection)
