"""Read a request's body within the limits of size, time and memory."""

from __future__ import annotations

import asyncio
import contextlib
import zlib
from collections.abc import AsyncIterator

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from ipu_bridge.serving.limits import Rejection
from ipu_bridge.serving.service import Service

_ANY_HEADER = 32 + zlib.MAX_WBITS  # gzip's or zlib's


@contextlib.asynccontextmanager
async def read_body(request: web.Request, service: Service) -> AsyncIterator[bytes]:
    """The body, decompressed. It counts against the server's memory until the block ends."""
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise Rejection(415, "Content-Encoding must be gzip or deflate.")
    try:
        async with asyncio.timeout(service.limits.body_timeout):
            body = await _read(request, service, is_compressed=encoding != "identity")
    except TimeoutError:
        raise Rejection(408, f"The body took over {service.limits.body_timeout:g} s.") from None
    except zlib.error as error:
        raise Rejection(400, f"The body is not valid {encoding}: {error}") from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise Rejection(400, "The body's chunks are malformed.") from None
    except ConnectionError:
        raise Rejection(499, "The client went away.") from None
    with service.bodies.holding(len(body)):
        yield body


async def _read(request: web.Request, service: Service, is_compressed: bool) -> bytes:
    # `int` refuses thousands of digits, even if they are leading zeros.
    declared = int(request.headers.get("content-length", "").strip().lstrip("0") or 0)
    _check(declared, service)
    _invite(request)
    inflater = zlib.decompressobj(_ANY_HEADER) if is_compressed else None
    parts, sent, size = [], 0, 0
    try:
        while part := await request.content.readany():
            sent += len(part)
            if inflater:
                part = inflater.decompress(part, service.limits.max_body_bytes + 1 - size)
            parts.append(part)
            size += len(part)
            service.bodies.held += len(part)
            _check(max(sent, size), service)
            if inflater and inflater.unused_data:
                break
        if inflater and (inflater.unused_data or not inflater.eof):
            raise zlib.error("it is not one whole stream")
        if sent < declared:  # a parser may leave what follows such a head to the new protocol
            raise Rejection(400, "The server speaks only HTTP/1.1. Send no Upgrade header.")
        return b"".join(parts)
    finally:
        service.bodies.held -= size
        parts.clear()


def _invite(request: web.Request) -> None:
    """A client that asks first is told to go on only when its head has passed every check."""
    asks = request.headers.get("expect", "").lower() == "100-continue"
    if asks and request.version >= HttpVersion11 and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


def _check(size: int, service: Service) -> None:
    limit = service.limits.max_body_bytes
    if size > limit:
        raise Rejection(413, f"The body is larger than the limit of {limit:,} bytes.")
    service.bodies.check()
