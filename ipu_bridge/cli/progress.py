"""A status line on stderr, for work that turns out to be long."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
from collections.abc import Iterator

from tqdm import tqdm

QUIET_SECONDS = 2.0


class _LatestStage(logging.Handler):
    stage = ""

    def emit(self, record: logging.LogRecord) -> None:
        self.stage = f": {record.getMessage()}"


@contextlib.contextmanager
def progress(title: str) -> Iterator[None]:
    """Shows the time so far, and the stage last logged to `ipu_bridge.progress`."""
    latest, done = _LatestStage(), threading.Event()
    log = logging.getLogger("ipu_bridge.progress")

    def show() -> None:
        if done.wait(QUIET_SECONDS):
            return
        with tqdm(desc=title, bar_format="{desc} [{elapsed}]", leave=False) as line:
            line.start_t -= QUIET_SECONDS
            while not done.is_set():
                line.set_description_str(title + latest.stage)
                done.wait(0.2 if sys.stderr.isatty() else 10)

    log.setLevel(logging.DEBUG)
    log.addHandler(latest)
    thread = threading.Thread(target=show, daemon=True)
    with contextlib.suppress(RuntimeError):  # there is no memory for a thread
        thread.start()
    try:
        yield
    finally:
        done.set()
        if thread.is_alive():
            thread.join()
        log.removeHandler(latest)
        log.setLevel(logging.NOTSET)
