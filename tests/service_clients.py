"""One way to send a request on each HTTP library that services are intercepted on."""

import asyncio
import json

import aiohttp
import httpx
import httpx2
import pytest
import requests


def _httpx(library):
    def send(method, url, *, timeout=5, **options):
        response = library.request(method, url, timeout=timeout, **options)
        return response.status_code, response.text

    return send


def _async_httpx(method, url, *, timeout=5, **options):
    async def send():
        async with httpx.AsyncClient(timeout=timeout) as client:
            response = await client.request(method, url, **options)
        return response.status_code, response.text

    return asyncio.run(send())


def _aiohttp(method, url, *, timeout=5, **options):
    async def send():
        limits = aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout)
        async with (
            aiohttp.ClientSession(timeout=limits) as session,
            session.request(method, url, **options) as response,
        ):
            return response.status, await response.text()

    return asyncio.run(send())


CLIENTS = {
    "httpx": _httpx(httpx),
    "httpx2": _httpx(httpx2),
    "async-httpx": _async_httpx,
    "aiohttp": _aiohttp,
    "requests": _httpx(requests),
}
every_client = pytest.mark.parametrize("send", CLIENTS.values(), ids=CLIENTS)


def answer(sent):
    status, text = sent
    return status, json.loads(text)
