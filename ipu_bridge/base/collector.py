"""Make Python's cycle collector run less often while graphs are built."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator

from ipu_bridge.base.forks import in_forked_child

_ALLOCATIONS_BETWEEN_COLLECTIONS = 2_000_000


class _Threshold:
    """The collector's threshold belongs to the process, so overlapping builds are counted."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._builds = 0
        self._usual = 0
        in_forked_child(self, _Threshold._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.Lock()

    def raise_(self) -> None:
        with self._lock:
            self._builds += 1
            if self._builds == 1:
                self._usual = gc.get_threshold()[0]
                if self._usual:  # zero means that the program wants no collections
                    gc.set_threshold(max(self._usual, _ALLOCATIONS_BETWEEN_COLLECTIONS))

    def restore(self) -> None:
        with self._lock:
            self._builds -= 1
            if not self._builds:
                gc.set_threshold(self._usual)


_threshold = _Threshold()


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """Each collection walks the whole growing graph and frees nothing: a third of a build's time.

    The collector stays enabled, so other threads' cycles are still freed.
    """
    _threshold.raise_()
    try:
        yield
    finally:
        _threshold.restore()
