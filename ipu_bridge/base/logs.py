"""Keep the control characters in a model's names out of the log."""

from __future__ import annotations

import logging

from ipu_bridge.errors import printable


def escape_logged_names() -> None:
    for name in ("ipu_bridge", "ipu_bridge.progress"):  # a filter does not apply to child loggers
        logging.getLogger(name).addFilter(_escape)


def _escape(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    escaped = printable(message, keep_lines="\n" in str(record.msg))
    if escaped != message:
        record.msg, record.args = escaped, ()
    return True
