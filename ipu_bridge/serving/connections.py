"""Uvicorn's connection, with the bounds that it lacks: on headers, and on clients that stall."""

from __future__ import annotations

import asyncio
import contextlib
import json
import socket

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

ABANDONED = "ipu_bridge.abandoned"  # in a request's scope, once its client has gone
LATE = "ipu_bridge.late"  # there too, once its body has taken too long
_MAX_HEAD_BYTES = 2**16
_MAX_PIPELINED = 4096


class Connection(HttpToolsProtocol):
    _unparsed = 0  # bytes since the last that completed a head or belonged to a body
    _is_stopping = False
    _state: object = None
    _since = 0.0  # when `watch` first saw that state

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._socket = transport.get_extra_info("socket")

    def connection_lost(self, exc: Exception | None) -> None:
        if self.cycle:
            self.cycle.scope[ABANDONED] = True  # type: ignore[literal-required]
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unparsed += len(data)
        super().data_received(data)
        if self._unparsed > _MAX_HEAD_BYTES:
            self._refuse(431, f"The headers are larger than {_MAX_HEAD_BYTES:,} bytes.")
        elif len(self.pipeline) > _MAX_PIPELINED:
            self.transport.abort()

    def on_headers_complete(self) -> None:
        self._unparsed = 0
        super().on_headers_complete()
        if self._is_stopping:
            self.cycle.keep_alive = False

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._unparsed = 0
        super().on_message_complete()

    def resume_writing(self) -> None:
        self._state = None  # the client is reading, though as much may be unsent at each look
        super().resume_writing()

    def shutdown(self) -> None:
        self._is_stopping = True
        has_begun = self._unparsed and self._is_between_requests
        if not (has_begun or self.transport.is_closing()):
            super().shutdown()

    def watch(self, now: float, patience: float) -> None:
        """Called now and then, which costs a request less than timers would."""
        unsent = 0
        with contextlib.suppress(AttributeError):  # a TLS transport that was closed twice
            unsent = self.transport.get_write_buffer_size()
        is_closing, is_idle = self.transport.is_closing(), self._is_between_requests
        if is_closing and not unsent and self.scheme == "https":
            # TLS would wait 30 s for a farewell, which a client that is not reading never sends.
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RD)
        has_begun = is_idle and self._unparsed > 0
        awaits_body = not is_idle and self.cycle.more_body and not self.pipeline
        state = (self.cycle, unsent, is_closing, is_idle, has_begun, awaits_body)
        if state != self._state:
            self._state, self._since = state, now
        elif now - self._since > patience:
            if unsent or is_closing:
                self.transport.abort()
            elif awaits_body:
                self.cycle.scope[LATE] = True  # type: ignore[literal-required]
                self.cycle.message_event.set()  # wakes whoever reads it
            elif has_begun:
                self._refuse(408, f"The headers took over {patience:g} s.")
            elif is_idle and now - self._since > self.timeout_keep_alive:
                self.transport.close()

    @property
    def _is_between_requests(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _refuse(self, status: int, message: str) -> None:
        if self.transport.is_closing():
            return
        if self._is_between_requests:
            body = json.dumps({"error": message})
            head = f"content-type: application/json\r\ncontent-length: {len(body)}"
            rest = f"{head}\r\nconnection: close\r\n\r\n{body}"
            self.transport.write(STATUS_LINE[status] + rest.encode())
        self.transport.close()
