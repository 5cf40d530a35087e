"""Listen, and run the application until a signal asks it to stop."""

from __future__ import annotations

import signal
import socket
from collections.abc import Callable

import uvicorn
from starlette.applications import Starlette

from ipu_bridge.errors import FileError, OptionError

_STOP_SECONDS = 600  # the longest that accepted work may take; a compile for an IPU is minutes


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
    on_ready: Callable[[str], None],
) -> None:
    """On SIGTERM or SIGINT it stops listening, answers what it has accepted, and returns."""
    config = uvicorn.Config(
        app,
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
    server = uvicorn.Server(config)
    for stop in (signal.SIGTERM, signal.SIGINT):  # Uvicorn raises them again after it has stopped
        signal.signal(stop, server.handle_exit)
    bound.listen(config.backlog)
    host, port = bound.getsockname()[:2]
    on_ready(f"http{'s' * bool(certificate)}://{f'[{host}]' if ':' in host else host}:{port}")
    server.run([bound])
