"""A client made of a bare socket, which sends exactly what it is given."""

import json
import socket
from http.client import HTTPResponse
from urllib.parse import urlsplit

CHAT = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}]}


def connect(url):
    address = urlsplit(url)
    return socket.create_connection((address.hostname, address.port), timeout=30)


def head(*lines, method="POST", path="/v1/chat/completions"):
    return "\r\n".join([f"{method} {path} HTTP/1.1", "host: here", *lines, "", ""]).encode()


def post(body=CHAT, *lines, **options):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return head(f"content-length: {len(data)}", *lines, **options) + data


def response_on(client, method="POST"):
    response = HTTPResponse(client, method=method)
    response.begin()
    return response


def exchange(url, data):
    """The status and the JSON of the answer to `data`, on a connection of its own."""
    with connect(url) as client:
        client.sendall(data)
        with response_on(client) as response:
            return response.status, json.loads(response.read())


def read_to_the_end(client):
    return b"".join(iter(lambda: client.recv(65536), b""))
