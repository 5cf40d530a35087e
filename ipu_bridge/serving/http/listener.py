"""The HTTP server: aiohttp behind our connections, with refusals in JSON and a graceful stop."""

from __future__ import annotations

import asyncio
import logging
import socket
import ssl
from collections.abc import Iterable

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from ipu_bridge.errors import Error, FileError, OptionError
from ipu_bridge.serving.http.connections import MAX_HEAD_BYTES, Connection
from ipu_bridge.serving.listening import STOP_SECONDS, Tls
from ipu_bridge.serving.service import Service, status_of

_BACKLOG = 2048
_WATCH_SECONDS = 0.1
_REFUSAL_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback for each malformed request, so a client could fill a disk."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


_log = logging.getLogger("ipu_bridge.http")
_log.addFilter(_is_our_fault)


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


class HttpListener:
    def __init__(
        self,
        service: Service,
        bound: socket.socket,
        tls: Tls | None,
        routes: Iterable[web.RouteDef],
    ) -> None:
        self._bound, self._context = bound, _tls_context(tls) if tls else None
        self._patience, self._routes = service.limits.body_timeout, routes
        self._connections: set[Connection] = set()

    async def start(self) -> str:
        self._runner = web.AppRunner(
            _application(self._routes),
            access_log=None,
            logger=_log,
            handler_cancellation=True,
            auto_decompress=False,  # `read_body` does it, within the limits
            max_line_size=MAX_HEAD_BYTES,
            max_field_size=MAX_HEAD_BYTES,
            # Closing on an unread body would reset the connection, and hide the refusal.
            lingering_time=self._patience,
            shutdown_timeout=1,
        )
        await self._runner.setup()
        new_protocol = self._runner.server
        assert new_protocol is not None
        self._server = await asyncio.get_running_loop().create_server(
            lambda: Connection(new_protocol(), self._patience, self._connections),
            sock=self._bound,
            ssl=self._context,
            backlog=_BACKLOG,
        )
        self._watcher = asyncio.create_task(self._watch())
        host, port = self._bound.getsockname()[:2]
        scheme = "https" if self._context else "http"
        return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"

    async def stop(self) -> None:
        self._server.close()
        loop = asyncio.get_running_loop()
        deadline = loop.time() + STOP_SECONDS
        while loop.time() < deadline:
            for connection in self._connections:
                connection.stop()
            await asyncio.sleep(_WATCH_SECONDS)  # one that was just accepted appears meanwhile
            if not self._connections:
                break
        for connection in list(self._connections):
            connection.abort()
        self._watcher.cancel()
        await self._runner.cleanup()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            now = asyncio.get_running_loop().time()
            for connection in list(self._connections):
                connection.watch(now)


def _tls_context(tls: Tls) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(tls.certificate, tls.key)
    except OSError as error:
        files = " and ".join(filter(None, tls))
        raise FileError(f"Cannot use {files} for TLS: {error.strerror}.") from None
    return context


def _application(routes: Iterable[web.RouteDef]) -> web.Application:
    application = web.Application(middlewares=[_answering])
    application.add_routes(
        web.route(x.method, x.path, x.handler, **x.kwargs, expect_handler=_leave_to_read_body)
        for x in routes
    )
    application.on_response_prepare.append(_complete_headers)
    return application


async def _leave_to_read_body(request: web.Request) -> None:
    """By itself, aiohttp would invite a body that is then refused."""


def _connection_of(request: web.Request) -> Connection | None:
    """None once the client has gone."""
    transport = request.transport
    protocol = transport.get_protocol() if transport and not transport.is_closing() else None
    return protocol if isinstance(protocol, Connection) else None


@web.middleware
async def _answering(request: web.Request, handler: Handler) -> web.StreamResponse:
    if (connection := _connection_of(request)) is None:
        return _refusal(499, "The client went away.")
    with connection.answering(request.content):
        try:
            return await handler(request)
        except Error as error:
            return _refusal(status_of(error), str(error))
        except web.HTTPClientError as error:  # no such route, or not by that method
            return _refusal(error.status, f"{error.reason}: {request.method} {request.path[:200]}")


def _refusal(status: int, message: str) -> web.Response:
    return web.json_response({"error": message}, status=status)


async def _complete_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_REFUSAL_HEADERS.get(response.status, {}))
    connection = _connection_of(request)
    if not connection or connection.is_ending or not request.content.is_eof():
        response.force_close()
        response.headers["connection"] = "close"
