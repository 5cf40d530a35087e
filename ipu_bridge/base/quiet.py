"""Silence the package's log during a trial."""

from __future__ import annotations

import contextlib
import contextvars
import logging
from collections.abc import Iterator

_is_quiet = contextvars.ContextVar("is_quiet", default=False)
logging.getLogger("ipu_bridge").addFilter(lambda _: not _is_quiet.get())


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Log nothing from this thread, since what a trial warns of need not hold for the model."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)
