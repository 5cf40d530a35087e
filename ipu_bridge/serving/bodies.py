"""Read requests' bodies within the limits of size and time."""

from __future__ import annotations

import zlib
from collections.abc import Mapping

from starlette.requests import Request

from ipu_bridge.serving.connections import LATE
from ipu_bridge.serving.limits import BODIES_IN_MEMORY, Allowance, Limits, Rejection

_ENDED = "ipu_bridge.body_ended"  # in a request's scope
_ANY_HEADER = 32 + zlib.MAX_WBITS  # gzip's or zlib's


def has_unread_body(request: Request) -> bool:
    return _ENDED not in request.scope and (
        "transfer-encoding" in request.headers
        or _size(request.headers.get("content-length", "").encode()) > 0
    )


def _size(content_length: bytes) -> int:
    return int(content_length.lstrip(b"0") or 0)


class Bodies:
    def __init__(self, limits: Limits) -> None:
        self._limits, self._memory = limits, Allowance(limits.max_body_bytes * BODIES_IN_MEMORY)

    async def read(self, request: Request, headers: Mapping[bytes, bytes]) -> bytes:
        """The body, decompressed. It counts against the server's memory until it is released."""
        encoding = headers.get(b"content-encoding", b"identity").lower()
        if encoding not in (b"identity", b"gzip", b"deflate"):
            raise Rejection(415, "Content-Encoding must be gzip or deflate.")
        self._check(declared := _size(headers.get(b"content-length", b"")))
        inflater = None if encoding == b"identity" else zlib.decompressobj(_ANY_HEADER)
        parts, sent, size, more = [], 0, 0, True
        try:
            while more:
                message = await request.receive()
                if "body" not in message:
                    raise Rejection(499, "The client went away.")
                part, more = message["body"], message.get("more_body", False)
                if not more:
                    request.scope[_ENDED] = True
                elif LATE in request.scope:
                    raise Rejection(408, f"The body took over {self._limits.body_timeout:g} s.")
                sent += len(part)
                if inflater:
                    part = inflater.decompress(part, self._limits.max_body_bytes + 1 - size)
                parts.append(part)
                size += len(part)
                self._memory.held += len(part)
                self._check(max(sent, size))
                if inflater and (inflater.unused_data or not (more or inflater.eof)):
                    raise zlib.error("it is not one whole stream")
        except zlib.error as error:
            raise Rejection(400, f"The body is not valid {encoding.decode()}: {error}") from None
        finally:
            self._memory.held -= size
        if sent < declared:  # Uvicorn's parser leaves what follows such a head to the new protocol
            raise Rejection(400, "The server speaks only HTTP/1.1. Send no Upgrade header.")
        self._memory.held += size
        return b"".join(parts)

    def release(self, body: bytes) -> None:
        self._memory.held -= len(body)

    def _check(self, size: int) -> None:
        limit = self._limits.max_body_bytes
        if size > limit:
            raise Rejection(413, f"The body is larger than the limit of {limit:,} bytes.")
        self._memory.check()
