"""Responses that must outlast their first write."""

from __future__ import annotations

from collections.abc import Mapping

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ipu_bridge.serving.connections import LATE
from ipu_bridge.serving.limits import Allowance

SLICE_BYTES = 2**20


class LargeAnswer(Response):
    """Sent as fast as the client reads, and counted against the server's memory until then."""

    def __init__(self, body: bytes, headers: Mapping[str, str], memory: Allowance) -> None:
        super().__init__(body, headers=headers)
        self._memory = memory

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._memory.held += len(self.body)
        try:
            await _start(self, send)
            await send({"type": "http.response.body"})
        finally:
            self._memory.held -= len(self.body)


class EarlyRefusal(Response):
    """For a request whose body is still to come, after which the connection is of no use.

    Closing on unread bytes would reset it, and a client that is still sending would see only that.
    """

    def __init__(self, body: bytes, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(body, status, {**headers, "connection": "close"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _start(self, send)
        while LATE not in scope and (await receive()).get("more_body"):
            pass
        await send({"type": "http.response.body"})


async def _start(response: Response, send: Send) -> None:
    """Send all of it, but leave it open."""
    status, headers, body = response.status_code, response.raw_headers, response.body
    await send({"type": "http.response.start", "status": status, "headers": headers})
    for start in range(0, len(body), SLICE_BYTES):
        part = body[start : start + SLICE_BYTES]
        await send({"type": "http.response.body", "body": part, "more_body": True})
