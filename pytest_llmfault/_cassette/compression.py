"""Decompression that stops at a limit."""

import gzip
import importlib
import io
import sys
import zlib
from collections.abc import Callable

import brotli

from pytest_llmfault._cassette.limits import Unusable, too_large

GZIP_MAGIC = b"\x1f\x8b"


def _gunzip(data: bytes, size: int) -> bytes:
    with gzip.open(io.BytesIO(data)) as file:
        return _read(file, size)


def _unzstd(data: bytes, size: int) -> bytes:
    # Whoever recorded zstd had this installed, as httpx2 asks for zstd only then.
    name = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    try:
        zstd = importlib.import_module(name)
    except ImportError:
        raise Unusable(f"holds zstd data, which needs {name}. Install it") from None
    try:
        with zstd.ZstdFile(io.BytesIO(data)) as file:
            return _read(file, size)
    except zstd.ZstdError as error:
        raise OSError(error) from None


def _read(file: io.BufferedIOBase, size: int) -> bytes:
    # One `read(size)` would allocate the whole limit for every small body.
    content = bytearray()
    while len(content) < size and (block := file.read(2**16)):
        content += block
    return bytes(content)


def _inflate(data: bytes, size: int) -> bytes:
    decoder = zlib.decompressobj()
    content = decoder.decompress(data, size)
    if len(content) < size and not decoder.eof:
        raise EOFError("it ends early")
    return content


def _unbrotli(data: bytes, size: int) -> bytes:
    decoder = brotli.Decompressor()
    content: bytes = decoder.process(data, output_buffer_limit=size)
    if len(content) < size and not decoder.is_finished():
        raise EOFError("it ends early")
    return content


DECODERS: dict[str, Callable[[bytes, int], bytes]] = {
    "gzip": _gunzip,
    "deflate": _inflate,
    "br": _unbrotli,
    "zstd": _unzstd,
}


def decompress(data: bytes, encoding: str, limit: int, where: str = "") -> bytes:
    try:
        content = DECODERS[encoding](data, limit + 1)
    except (OSError, EOFError, zlib.error, brotli.error) as error:
        raise Unusable(f"has cut-off or damaged {encoding} data{where} ({error})") from None
    if len(content) > limit:
        raise too_large(" once decompressed")
    return content
