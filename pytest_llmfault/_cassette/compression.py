"""Decompression that stops at a limit."""

import gzip
import importlib
import io
import sys
import zlib
from collections.abc import Callable

from pytest_llmfault._cassette.limits import Unusable, too_large

GZIP_MAGIC = b"\x1f\x8b"


def _unzstd(data: bytes, size: int) -> bytes:
    # httpx2 asks for zstd only if this module is installed, so whoever recorded the data had it.
    name = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    try:
        zstd = importlib.import_module(name)
    except ImportError:
        raise Unusable(f"holds zstd data, which needs {name}. Install it") from None
    try:
        return _read(zstd.ZstdFile(io.BytesIO(data)), size)
    except zstd.ZstdError as error:
        raise OSError(error) from None


def _read(file: io.BufferedIOBase, size: int) -> bytes:
    # One `read(size)` would allocate the whole limit for every small body.
    content = bytearray()
    with file:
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
    # The import is here because brotli is a compiled extension, and few cassettes need it.
    try:
        import brotli
    except ImportError:
        raise Unusable("holds brotli data, which needs brotli. Install it") from None
    # Only brotli 1.2 can limit its output, so we limit the input. A few bytes can yield 16 MiB.
    decoder, content, step = brotli.Decompressor(), bytearray(), 16
    for start in range(0, len(data), step):
        try:
            content += decoder.process(data[start : start + step])
        except brotli.error as error:
            raise OSError(error) from None
        if len(content) >= size:
            break
    if len(content) < size and not decoder.is_finished():
        raise EOFError("it ends early")
    return bytes(content)


DECODERS: dict[str, Callable[[bytes, int], bytes]] = {
    "gzip": lambda data, size: _read(gzip.GzipFile(fileobj=io.BytesIO(data)), size),
    "deflate": _inflate,
    "br": _unbrotli,
    "zstd": _unzstd,
}


def decompress(data: bytes, encoding: str, limit: int, where: str = "") -> bytes:
    try:
        # Ask for one byte more than the limit, to see whether it is exceeded.
        content = DECODERS[encoding](data, limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise Unusable(f"has cut-off or damaged {encoding} data{where} ({error})") from None
    if len(content) > limit:
        raise too_large(" once decompressed")
    return content
