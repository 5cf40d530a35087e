"""The queue of a model's submitted calls."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ipu_bridge.base.forks import in_forked_child
from ipu_bridge.errors import DeviceError

MAX_UNFINISHED = 8
_log = logging.getLogger("ipu_bridge")


class _Submitted(Future[Any]):
    """A future that a forked child cannot wait for, since only its parent runs the call."""

    _is_inherited = False

    def inherit(self) -> None:
        self._condition = threading.Condition()  # a thread of the parent may hold the old one
        self._is_inherited = not self.done()

    def result(self, timeout: float | None = None) -> Any:
        self._require_own()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._require_own()
        return super().exception(timeout)

    def _require_own(self) -> None:
        if self._is_inherited:
            raise DeviceError(
                "This call was unfinished when the process forked, so only the parent gets its "
                "result. Submit it again."
            )


class Submissions:
    """Runs calls one at a time, in order, on a thread that lives only while there are any.

    A future's callbacks run on that thread, and may use the model, so it never waits for itself.
    """

    def __init__(self) -> None:
        self._is_closed = False
        self._start_empty()
        in_forked_child(self, Submissions._after_fork)

    def _start_empty(self) -> None:
        self._changed = threading.Condition()
        self._waiting: deque[tuple[_Submitted, Callable[[], Any]]] = deque()
        self._running: _Submitted | None = None
        self._worker: threading.Thread | None = None
        self._added = self._finished = 0

    def add(self, call: Callable[[], Any]) -> Future[Any]:
        future = _Submitted()
        with self._changed:
            if not self._is_worker():
                self._changed.wait_for(lambda: self._unfinished < MAX_UNFINISHED or self._is_closed)
            if self._is_closed:
                raise DeviceError("The model is closed.")
            if self._worker is None:
                self._worker = self._started_worker()
            self._waiting.append((future, call))
            self._added += 1
        return future

    def wait(self) -> None:
        """Return once the calls that were added before now have finished."""
        if self._worker and not self._is_worker():
            with self._changed:
                added = self._added
                self._changed.wait_for(lambda: self._finished >= added)

    def close(self) -> None:
        """Refuse further calls, and finish those that were added."""
        with self._changed:
            self._is_closed, worker = True, self._worker
            self._changed.notify_all()
        if self._is_worker():
            while self._waiting:
                self._run_next()
        elif worker:
            worker.join()

    @property
    def _unfinished(self) -> int:
        return self._added - self._finished

    def _is_worker(self) -> bool:
        return threading.current_thread() is self._worker

    def _started_worker(self) -> threading.Thread:
        worker = threading.Thread(target=self._work, name="ipu_bridge-submit", daemon=False)
        try:
            worker.start()
        except RuntimeError as error:
            raise DeviceError(f"Cannot start a thread for submit: {error}. Use run.") from None
        return worker

    def _work(self) -> None:
        while True:
            with self._changed:
                if not self._waiting:
                    self._worker = None
                    return
            self._run_next()

    def _run_next(self) -> None:
        future, call = self._waiting[0]
        self._running = future  # before it leaves the queue, so that a fork always finds it
        self._waiting.popleft()
        try:
            if future.set_running_or_notify_cancel():
                _settle(future, call)
        except BaseException:  # such as a callback's SystemExit, which must not strand later calls
            _log.exception("A callback of a submitted call failed.")
        with self._changed:
            self._running = None
            self._finished += 1
            self._changed.notify_all()

    def _after_fork(self) -> None:
        for future in filter(None, (self._running, *(future for future, _ in self._waiting))):
            future.inherit()
        self._start_empty()


def _settle(future: _Submitted, call: Callable[[], Any]) -> None:
    try:
        result = call()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)
