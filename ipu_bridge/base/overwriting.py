"""Keep a command from replacing a file that it reads.

Files are known by device and inode, so links and other spellings of a path count as the same file.
Outside `inputs_protected` nothing is recorded: a program may well save over what it has loaded.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ipu_bridge.errors import OptionError

_Identity = tuple[int, int]


@dataclass
class _Record:
    read: dict[_Identity, tuple[Path, str]] = field(default_factory=dict)  # and what each holds
    reserved: dict[_Identity, Path] = field(default_factory=dict)


_records: list[_Record] = []  # shared by all threads, since a server compiles in its own


@contextlib.contextmanager
def inputs_protected() -> Iterator[None]:
    _records.append(_Record())
    try:
        yield
    finally:
        _records.pop()


def note_read(path: Path, what: str) -> None:
    """Record that the file holds `what`, and refuse if it is reserved as an output."""
    if _records and (identity := _identity(path)):
        record = _records[-1]
        record.read.setdefault(identity, (path, what))
        if identity in record.reserved:
            refuse_if_read(record.reserved[identity])


def reserve_output(path: Path) -> None:
    """Refuse an output that was read, or as soon as it is, and so before the work is done."""
    refuse_if_read(path)
    if _records and (identity := _identity(path)):
        _records[-1].reserved[identity] = path


def refuse_if_read(path: Path) -> None:
    if _records and (identity := _identity(path)) and identity in _records[-1].read:
        source, what = _records[-1].read[identity]
        raise OptionError(f"Writing {path} would overwrite {what} {source}. Choose another name.")


def _identity(path: Path) -> _Identity | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
