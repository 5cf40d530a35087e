"""Listen, and run the application until a signal asks it to stop."""

from __future__ import annotations

import asyncio
import signal
import socket
from collections.abc import Callable
from types import FrameType
from typing import cast

import uvicorn
from starlette.applications import Starlette

from ipu_bridge.errors import FileError, OptionError
from ipu_bridge.serving.connections import Connection

_STOP_SECONDS = 600  # the longest that accepted work may take; a compile for an IPU is minutes
_WATCH_SECONDS = 0.25


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, patience: float) -> None:
        super().__init__(config)
        self._patience = patience

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.should_exit = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that a second Ctrl-C ends even a compile

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._watch()

    def _watch(self) -> None:
        loop = asyncio.get_running_loop()
        loop.call_later(_WATCH_SECONDS, self._watch)
        for connection in list(self.server_state.connections):
            cast(Connection, connection).watch(loop.time(), self._patience)


def bound_socket(host: str, port: int) -> socket.socket:
    """Taken first, so that a busy port is known before the models compile."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        raise OptionError(
            f"Cannot listen on {host}:{port}: {getattr(error, 'strerror', error)}."
        ) from None
    return bound


def serve(
    app: Starlette,
    bound: socket.socket,
    certificate: str | None,
    key: str | None,
    patience: float,
    on_ready: Callable[[str], None],
) -> None:
    """On SIGTERM or SIGINT it stops listening, answers what it has accepted, and returns.

    `patience` is how many seconds a client may take over its headers, or leave an answer unread.
    """
    config = uvicorn.Config(
        app,
        http=Connection,
        ssl_certfile=certificate,
        ssl_keyfile=key,
        log_level="warning",
        access_log=False,
        lifespan="off",
        proxy_headers=False,
        ws="none",
        timeout_keep_alive=75,
        timeout_graceful_shutdown=_STOP_SECONDS,
    )
    try:
        config.load()
    except OSError as error:
        raise FileError(f"Cannot use {certificate} and {key} for TLS: {error.strerror}.") from None
    server = _Server(config, patience)
    for stop in (signal.SIGTERM, signal.SIGINT):  # Uvicorn does so only after we have said ready
        signal.signal(stop, server.handle_exit)
    bound.listen(config.backlog)
    host, port = bound.getsockname()[:2]
    on_ready(f"http{'s' * bool(certificate)}://{f'[{host}]' if ':' in host else host}:{port}")
    server.run([bound])
