"""Put Ctrl-C off until training is between two steps."""

from __future__ import annotations

import contextlib
import logging
import signal
import threading
from collections.abc import Iterator
from types import FrameType

_log = logging.getLogger("ipu_bridge")


class Interruption:
    """Remembers a Ctrl-C that came while it could not be raised."""

    def __init__(self) -> None:
        self.is_requested = False
        self._is_allowed = False

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """A first Ctrl-C only sets `is_requested`. A program's own handler is left in place."""
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, self._handle)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """Ctrl-C ends this block at once and sets `is_requested`, since a loader may wait long."""
        try:
            self._is_allowed = True
            yield
        except KeyboardInterrupt:
            self.is_requested = True
        finally:
            self._is_allowed = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._is_allowed or self.is_requested:
            raise KeyboardInterrupt
        self.is_requested = True
        _log.warning("Saving a checkpoint after this step. Press Ctrl-C again to stop without it.")
