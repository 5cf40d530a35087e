"""One client's connection, with the bounds that aiohttp lacks: on heads, and on stalls."""

from __future__ import annotations

import asyncio
import contextlib
import json
import socket
from collections.abc import Iterator
from http import HTTPStatus
from typing import cast

from aiohttp import StreamReader

MAX_HEAD_BYTES = 2**16
_IDLE_SECONDS = 75


class Connection(asyncio.Protocol):
    """It stands between the transport and aiohttp's protocol, and parses nothing.

    Bytes that belong to no request's body are taken for the next head. aiohttp gets as many of them
    as a head may have, and the rest once it has begun a request.
    """

    def __init__(self, inner: asyncio.Protocol, patience: float, opened: set[Connection]) -> None:
        """`patience` is the seconds that a client may take over a head, or leave an answer unread.

        The connection is in `opened` for as long as it is open.
        """
        self._inner, self._patience, self._opened = inner, patience, opened
        self._body: StreamReader | None = None  # of the latest request
        self._is_answering = self._is_stopping = self._has_paused = False
        self._head_bytes, self._withheld = 0, b""
        self._requests = self._unsent = 0
        self._state: object = None
        self._since = 0.0  # when `watch` first saw that state
        self.is_ending = False  # the next answer is its last

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._socket = transport.get_extra_info("socket")
        self._is_tls = transport.get_extra_info("sslcontext") is not None
        self._opened.add(self)
        self._inner.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._opened.discard(self)
        self._body, self._withheld = None, b""
        self._inner.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self.is_ending = self._is_stopping
        self._forward(data)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._state = None  # the client is reading, though as much may be unsent at each look
        self._inner.resume_writing()

    @contextlib.contextmanager
    def answering(self, body: StreamReader) -> Iterator[None]:
        """Entered when a request's head has been parsed, and left when its handler ends."""
        self._body, self._is_answering, self._head_bytes = body, True, 0
        self._requests += 1
        if self._withheld and not self._transport.is_closing():
            if self._has_paused:
                self._has_paused = False
                self._transport.resume_reading()
            self._forward(b"")
        try:
            yield
        finally:
            self._is_answering = False

    def stop(self) -> None:
        """Close once every request that has begun to arrive is answered."""
        self._is_stopping = True

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(AttributeError):  # asyncio's TLS, when it was closed twice
            self._transport.abort()

    def watch(self, now: float) -> None:
        """Called a few times a second, which costs a request less than timers would.

        It acts only on a state that it sees twice, so aiohttp has had time to begin a request.
        """
        unsent, is_closing = self._unsent_bytes(), self._transport.is_closing()
        if is_closing and not unsent and self._is_tls:
            # TLS would wait 30 s for a farewell, which a client that is not reading never sends.
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RD)
        is_busy = self._is_answering or self._awaits_body
        state = (self._requests, is_busy, is_closing, unsent > 0, self._head_bytes > 0)
        has_read, self._unsent = unsent < self._unsent, unsent
        if state != self._state or has_read:
            self._state, self._since = state, now
        elif unsent or is_closing:
            if now - self._since > self._patience:
                self.abort()
        elif not is_busy:
            self._watch_head(now - self._since)

    def _watch_head(self, waited: float) -> None:
        if self._withheld:
            self._refuse(431, f"The headers are larger than {MAX_HEAD_BYTES:,} bytes.")
        elif self._head_bytes:
            if waited > self._patience:
                self._refuse(408, f"The headers took over {self._patience:g} s.")
        elif self._is_stopping or waited > _IDLE_SECONDS:
            self._transport.close()

    @property
    def _awaits_body(self) -> bool:
        return self._body is not None and not self._body.is_eof()

    def _forward(self, data: bytes) -> None:
        data, self._withheld = self._withheld + data, b""
        if not self._awaits_body:
            room = MAX_HEAD_BYTES - self._head_bytes
            data, self._withheld = data[:room], data[room:]
            self._head_bytes += len(data)
            if self._withheld:
                self._state = None
        if data:
            self._inner.data_received(data)
        if self._withheld and not self._transport.is_closing():
            self._has_paused = self._has_paused or self._transport.is_reading()
            self._transport.pause_reading()

    def _unsent_bytes(self) -> int:
        try:
            return self._transport.get_write_buffer_size()
        except AttributeError:  # asyncio's TLS, when it was closed twice
            return 0

    def _refuse(self, status: int, message: str) -> None:
        """For a request that aiohttp has not begun, and so cannot answer."""
        body = json.dumps({"error": message})
        lines = (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}",
            "content-type: application/json",
            f"content-length: {len(body)}",
            "connection: close",
            "",
            body,
        )
        self._transport.write("\r\n".join(lines).encode())
        self._transport.close()
