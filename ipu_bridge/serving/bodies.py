"""Read requests' bodies within the limits of size and time."""

from __future__ import annotations

import asyncio
import contextlib
import zlib
from collections.abc import AsyncIterator

from starlette.requests import ClientDisconnect, Request

from ipu_bridge.serving.limits import BODIES_IN_MEMORY, Allowance, Limits, Rejection

_ENDED = "ipu_bridge.body_ended"  # in a request's scope
_ANY_HEADER = 32 + zlib.MAX_WBITS  # gzip's or zlib's


def has_unread_body(request: Request) -> bool:
    return _ENDED not in request.scope and (
        "transfer-encoding" in request.headers or _declared_size(request) > 0
    )


def _declared_size(request: Request) -> int:
    return int(request.headers.get("content-length", "").lstrip("0") or 0)


class Bodies:
    def __init__(self, limits: Limits) -> None:
        self._limits, self._memory = limits, Allowance(limits.max_body_bytes * BODIES_IN_MEMORY)

    @contextlib.asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        """The body, decompressed. It counts against the server's memory until the block ends."""
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise Rejection(415, "Content-Encoding must be gzip or deflate.")
        self._check(declared := _declared_size(request))
        inflater = None if encoding == "identity" else zlib.decompressobj(_ANY_HEADER)
        parts, sent, size = [], 0, 0
        try:
            try:
                async with asyncio.timeout(self._limits.body_timeout):
                    async for part in request.stream():
                        sent += len(part)
                        if inflater:
                            part = inflater.decompress(part, self._limits.max_body_bytes + 1 - size)
                        parts.append(part)
                        size += len(part)
                        self._memory.held += len(part)
                        self._check(max(sent, size))
                        if inflater and inflater.unused_data:
                            raise zlib.error("bytes follow its end")
            except TimeoutError:
                raise Rejection(
                    408, f"The body took over {self._limits.body_timeout:g} s."
                ) from None
            except ClientDisconnect:
                raise Rejection(499, "The client went away.") from None
            except zlib.error as error:
                raise Rejection(400, f"The body is not valid {encoding}: {error}") from None
            if (
                sent < declared
            ):  # Uvicorn's parser takes what follows such a head for the new protocol
                raise Rejection(400, "The server speaks only HTTP/1.1. Send no Upgrade header.")
            request.scope[_ENDED] = True
            if inflater and not inflater.eof:
                raise Rejection(400, f"The body is not one whole {encoding} stream.")
            parts[:] = [b"".join(parts)]
            yield parts[0]
        finally:
            self._memory.held -= size

    def _check(self, size: int) -> None:
        limit = self._limits.max_body_bytes
        if size > limit:
            raise Rejection(413, f"The body is larger than the limit of {limit:,} bytes.")
        self._memory.check()
