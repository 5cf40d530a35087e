"""The adapter's log, under PopTorch's names for its levels."""

from __future__ import annotations

import functools
import logging
import os

from ipu_bridge.compat.poptorch.errors import BadValue

logger = logging.getLogger("ipu_bridge.poptorch")

_LEVELS: dict[str | int, int] = {
    **dict.fromkeys(["TRACE", "TRACE_ALL", 0, "DEBUG", "DEBUG_IR", 1], logging.DEBUG),
    **dict.fromkeys(["INFO", 2], logging.INFO),
    **dict.fromkeys(["WARN", 3], logging.WARNING),
    **dict.fromkeys(["ERR", 4], logging.ERROR),
    **dict.fromkeys(["OFF", 6], logging.CRITICAL),
}


def setLogLevel(level: str | int) -> None:
    if level not in _LEVELS:
        raise BadValue(
            f"Unknown log level: {level}. Valid values are DEBUG, ERR, INFO, OFF, TRACE and WARN."
        )
    logger.setLevel(_LEVELS[level])
    if _LEVELS[level] < logging.WARNING and not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())  # Python's last resort shows only warnings


@functools.cache
def log_once(message: str) -> None:
    logger.warning("%s", message)


def log_ignored(setting: str) -> None:
    """For a setting that changes no result."""
    log_once(f"ipu_bridge ignores {setting}, which changes no result.")


if os.environ.get("POPTORCH_LOG_LEVEL"):
    setLogLevel(os.environ["POPTORCH_LOG_LEVEL"])
