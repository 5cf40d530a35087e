"""The processes that poprun starts, which PopDist calls instances.

Once its backend runs, every device program is a barrier between them, and that includes loading
an engine and transferring weights. A process that reached one alone would wait for ever.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable
from typing import Any

from ipu_bridge.dialect.values import dims
from ipu_bridge.executable.executable import Segment
from ipu_bridge.runtime.popart import sdk
from ipu_bridge.runtime.processes import USE_IPUS, processes

_backend_is_running = False


def are_several() -> bool:
    launch = sdk.poprun()
    return launch is not None and launch.total_replicas > launch.local_replicas


def start_backend() -> None:
    """PopDist allows this once in a process, and wants the backend stopped before it exits."""
    global _backend_is_running
    if not _backend_is_running:
        group = processes()  # first, so that MPI starts before PopDist does and stops after it
        sdk.driver().start_popdist()
        group.at_exit(sdk.driver().stop_popdist)
        _backend_is_running = True


def open_session(segment: Segment, *arguments: Any) -> Any:
    """The driver's session for `segment`, made from its constructor's `arguments`."""
    create = functools.partial(sdk.driver().Session, *arguments)
    return _SessionInStep(segment, create) if _backend_is_running else create()


class _SessionInStep:
    """Holds a roll call before each call of the driver, which turns a hang into an error."""

    def __init__(self, segment: Segment, create: Callable[[], Any]) -> None:
        self._graph = repr((bool(segment.gradients), [dims(v) for v in segment.streamed_inputs]))
        self._session = self._together("create", create)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._session, name)
        return functools.partial(self._together, name, found) if callable(found) else found

    def _together(self, name: str, call: Callable[..., Any], *arguments: Any) -> Any:
        processes().meet(USE_IPUS, zlib.crc32(f"{name} {self._graph}".encode()))
        return call(*arguments)
