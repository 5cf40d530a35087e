"""Run the listeners until a signal asks them to stop."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

STOP_SECONDS = 600  # the longest that accepted work may take; a compile for an IPU is minutes


class Tls(NamedTuple):
    """Paths of PEM files. Without a file of its own, the key is in the certificate's."""

    certificate: str
    key: str | None


class Listener(Protocol):
    """One protocol's server on one port."""

    async def start(self) -> str:
        """Begin to accept connections, and return the address that clients should use."""

    async def stop(self) -> None:
        """Stop listening, and answer what has been accepted, within `STOP_SECONDS`."""


async def listen(listeners: Sequence[Listener], on_ready: Callable[[list[str]], None]) -> None:
    """`on_ready` gets each listener's address. It returns after SIGTERM or SIGINT."""
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()

    def on_signal() -> None:
        stopping.set()
        loop.remove_signal_handler(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that a second Ctrl-C ends even a compile

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, on_signal)
    started: dict[Listener, str] = {}
    try:
        for listener in listeners:
            started[listener] = await listener.start()
        on_ready(list(started.values()))
        await stopping.wait()
    finally:
        await asyncio.gather(*(listener.stop() for listener in started))
