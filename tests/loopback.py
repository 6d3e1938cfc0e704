"""A real HTTP server on loopback, which notes the paths that reached it."""

import json
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.sdks import completion

SILENT_SERVER = """
import socket, sys
port = socket.create_server(("127.0.0.1", 0))
paths = [socket.create_server(path, family=socket.AF_UNIX) for path in sys.argv[1:]]
print(port.getsockname()[1], flush=True)
sys.stdin.read()
"""


class Handler(BaseHTTPRequestHandler):
    """Answers everything alike, unless a subclass overrides `answer`."""

    def answer(self, body):
        """The status, headers and body for a request with this body."""
        reply = json.dumps(completion("from the server"))
        return 200, {"content-type": "application/json"}, reply.encode()

    def do_POST(self):
        asked = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.seen.append(self.path)
        status, headers, body = self.answer(asked)
        self.send_response(status)
        for name, value in {**headers, "content-length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def log_message(self, *args):
        pass


@contextmanager
def other_process(*paths):
    """Another program that listens at a port, which this yields, and at the sockets' paths."""
    command = [sys.executable, "-S", "-c", SILENT_SERVER, *paths]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield int(process.stdout.readline())


@contextmanager
def loopback_server(handler=Handler, *, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.seen = []
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"{'https' if tls else 'http'}://{server.host}"
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
