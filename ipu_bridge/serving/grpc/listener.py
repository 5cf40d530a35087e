"""The gRPC server on one port, with its settings and a graceful stop."""

from __future__ import annotations

import asyncio
from pathlib import Path

import grpc

from ipu_bridge.errors import FileError, OptionError
from ipu_bridge.serving.grpc.calls import Calls
from ipu_bridge.serving.grpc.servicer import handler
from ipu_bridge.serving.limits import Limits
from ipu_bridge.serving.listening import STOP_SECONDS, Tls
from ipu_bridge.serving.service import Service

_WATCH_SECONDS = 0.1
_MAX_METADATA_BYTES = 2**16


class GrpcListener:
    def __init__(self, service: Service, host: str, port: int, tls: Tls | None) -> None:
        """`host` is an IP address. With a name, gRPC would listen on every address that it has."""
        self._service, self._calls = service, Calls(service)
        self._host, self._port = f"[{host}]" if ":" in host else host, port
        self._credentials = _credentials(tls) if tls else None

    async def start(self) -> str:
        self._server = grpc.aio.server(
            handlers=[handler(self._service, self._calls)], options=_options(self._service.limits)
        )
        address = f"{self._host}:{self._port}"
        try:
            if self._credentials:
                port = self._server.add_secure_port(address, self._credentials)
            else:
                port = self._server.add_insecure_port(address)
        except RuntimeError:
            other = ", or gRPC cannot use the TLS key" if self._credentials else ""
            raise OptionError(
                f"Cannot listen for gRPC on {address}: the port is taken{other}."
            ) from None
        await self._server.start()
        return f"{self._host}:{port}"

    async def stop(self) -> None:
        await self._calls.stop_admitting()
        graceful = asyncio.create_task(self._server.stop(STOP_SECONDS))
        while not graceful.done() and not self._calls.only_wait_for_clients:
            await asyncio.wait([graceful], timeout=_WATCH_SECONDS)
        await self._server.stop(None)
        await graceful


def _options(limits: Limits) -> list[tuple[str, int]]:
    patience_ms = max(round(limits.body_timeout * 1000), 1000)
    return [
        ("grpc.so_reuseport", 0),  # or a second server would silently share the port
        ("grpc.max_receive_message_length", min(limits.max_body_bytes, 2**31 - 1)),
        ("grpc.max_metadata_size", _MAX_METADATA_BYTES),
        ("grpc.absolute_max_metadata_size", _MAX_METADATA_BYTES),
        ("grpc.server_handshake_timeout_ms", patience_ms),
        # Pings find a client that has frozen or vanished, and so free what its calls hold.
        ("grpc.keepalive_time_ms", patience_ms),
        ("grpc.keepalive_timeout_ms", patience_ms),
        ("grpc.http2.ping_timeout_ms", patience_ms),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def _credentials(tls: Tls) -> grpc.ServerCredentials:
    try:
        chain = Path(tls.certificate).read_bytes()
        key = Path(tls.key).read_bytes() if tls.key else chain
    except OSError as error:
        raise FileError(f"Cannot use {error.filename} for TLS: {error.strerror}.") from None
    return grpc.ssl_server_credentials([(key, chain)])
