"""Read a call's messages and write its answers, within the limits of time and memory.

gRPC gives us a message only when it is whole, so one on its way cannot be measured. Instead, the
number of calls that may wait long for one is limited.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Iterator
from typing import Any, TypeAlias

import grpc

from ipu_bridge.errors import InputError
from ipu_bridge.serving.limits import BODIES_IN_MEMORY, Allowance, Rejection
from ipu_bridge.serving.service import Service

Context: TypeAlias = grpc.aio.ServicerContext[bytes, bytes]
MAX_STREAMS = 32
_GLANCE_SECONDS = 0.5
_LULL_SECONDS, _MAX_LULLS = 0.25, 8
_STOPPING = "The server is stopping."


class Calls:
    """The calls of one listener."""

    def __init__(self, service: Service) -> None:
        self._answers, self._patience = service.answers, service.limits.body_timeout
        self._slow_reads, self.streams = Allowance(BODIES_IN_MEMORY), Allowance(MAX_STREAMS)
        self._working, self._last_work = 0, time.monotonic()
        self._arrivals, self._is_admitting = 0, True
        self._stopping_since: float | None = None

    def admit(self) -> None:
        self._arrivals += 1
        if not self._is_admitting:
            raise Rejection(503, _STOPPING)

    async def stop_admitting(self) -> None:
        """Take the calls that are on their way, and then refuse new ones until there is a lull.

        When gRPC stops, it cancels the calls that it has received but not yet given to us, and
        clients do not try a cancelled call again.
        """
        self._stopping_since = self._last_work = time.monotonic()
        for _ in range(_MAX_LULLS):
            before = self._arrivals
            await asyncio.sleep(_LULL_SECONDS)
            self._is_admitting = False
            if self._arrivals == before:
                break

    @property
    def only_wait_for_clients(self) -> bool:
        """Whether no request has been worked on for as long as a client may take."""
        return not self._working and time.monotonic() - self._last_work > self._patience

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        self._working += 1
        try:
            yield
        finally:
            self._working -= 1
            self._last_work = time.monotonic()

    async def read_request(self, context: Context) -> bytes:
        """The one message of a call that is not a stream."""
        try:
            async with asyncio.timeout(self._patience):
                with _reading(context) as read:
                    # Two waits, since a busy event loop can use up one before it sees the message.
                    if not (await _arrives(read) or await _arrives(read)):
                        with self._slow_reads.holding(1):
                            await read
        except TimeoutError:
            raise Rejection(408, f"The message took over {self._patience:g} s.") from None
        if not isinstance(message := read.result(), bytes):
            raise InputError("The call has no message.")
        return message

    async def read_next(self, context: Context) -> bytes | None:
        """A stream's next message, or None at its end. A stream may be silent for any time.

        A server that is stopping goes on with a stream until it pauses, or patience runs out.
        """
        if self._stopping_since and time.monotonic() - self._stopping_since > self._patience:
            raise Rejection(503, _STOPPING)
        with _reading(context) as read:
            while not await _arrives(read):
                if self._stopping_since and not await _arrives(read):
                    raise Rejection(503, _STOPPING)
        return message if isinstance(message := read.result(), bytes) else None

    async def write(self, context: Context, answer: bytes) -> None:
        """It has no time limit: gRPC would keep the answer even if we ended the call."""
        self._answers.held += len(answer)
        try:
            await context.write(answer)
        finally:
            self._answers.held -= len(answer)


@contextlib.contextmanager
def _reading(context: Context) -> Iterator[asyncio.Future[Any]]:
    read = asyncio.ensure_future(context.read())
    try:
        yield read
    finally:
        read.cancel()


async def _arrives(read: asyncio.Future[Any]) -> bool:
    if not read.done():
        await asyncio.wait([read], timeout=_GLANCE_SECONDS)
    return read.done()
