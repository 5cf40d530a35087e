"""Standard output that shows a model's names as text, whichever command prints them."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from ipu_bridge.errors import printable


class _Escaping:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        encoded = printable(text, keep_lines=True).encode(encoding, "backslashreplace")
        self._stream.write(encoded.decode(encoding))
        return len(text)

    def write_with_tabs(self, text: str) -> None:
        first, *others = text.split("\t")
        self.write(first)
        for part in others:
            self._stream.write("\t")
            self.write(part)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def write_prose(text: str) -> None:
    """Show generated text at once. Unlike a name, it keeps its tabs."""
    if isinstance(sys.stdout, _Escaping):
        sys.stdout.write_with_tabs(text)
        sys.stdout.flush()


@contextlib.contextmanager
def escaped_stdout() -> Iterator[None]:
    """It is flushed at the end, so that a full disk or a closed pipe is raised here."""
    if sys.stdout is None:  # the command was started with it closed
        yield
        return
    try:
        with contextlib.redirect_stdout(_Escaping(sys.stdout)):
            yield
    finally:
        try:
            sys.stdout.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
            raise
