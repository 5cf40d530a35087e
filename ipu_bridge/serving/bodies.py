"""Read requests' bodies within the limits of size and time."""

from __future__ import annotations

import asyncio
import contextlib
import zlib
from collections.abc import AsyncIterator

from starlette.requests import ClientDisconnect, Request

from ipu_bridge.serving.limits import BODIES_IN_MEMORY, Limits, Rejection

_ANY_HEADER = 32 + zlib.MAX_WBITS  # gzip's or zlib's


class Bodies:
    def __init__(self, limits: Limits) -> None:
        self._limits, self._held = limits, 0

    @contextlib.asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        """The body, decompressed. It counts against the server's memory until the block ends."""
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise Rejection(415, "Content-Encoding must be gzip or deflate.")
        self._check(int(request.headers.get("content-length", 0)))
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
                        size, self._held = size + len(part), self._held + len(part)
                        self._check(max(sent, size))
            except TimeoutError:
                raise Rejection(
                    408, f"The body took over {self._limits.body_timeout:g} s."
                ) from None
            except ClientDisconnect:
                raise Rejection(499, "The client went away.") from None
            except zlib.error as error:
                raise Rejection(400, f"The body is not valid {encoding}: {error}") from None
            if inflater and (not inflater.eof or inflater.unused_data):
                raise Rejection(400, f"The body is not one whole {encoding} stream.")
            parts[:] = [b"".join(parts)]
            yield parts[0]
        finally:
            self._held -= size

    def _check(self, size: int) -> None:
        limit = self._limits.max_body_bytes
        if size > limit:
            raise Rejection(413, f"The body is larger than the limit of {limit:,} bytes.")
        if self._held > limit * BODIES_IN_MEMORY:
            raise Rejection(503, "The server holds too many requests. Try again.")
