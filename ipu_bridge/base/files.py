"""Reading and writing users' files."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import glob
import os
import secrets
import shutil
import stat
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ipu_bridge.base import overwriting
from ipu_bridge.errors import FileError

StrPath = str | os.PathLike[str]

_LFS_POINTER = b"version https://git-lfs."


def as_path(path: object) -> Path:
    """A path that a user gave, with `~` as the home folder."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or "\0" in text:
        raise FileError(f"Expected the path of a file; got {path!r}.")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises for "~name")


def real_path(path: StrPath) -> Path:
    """The path without links. `Path.resolve` would raise a RuntimeError on a loop of them."""
    return Path(os.path.realpath(as_path(path)))


def check_writable(path: StrPath) -> None:
    """Fail now if `written_atomically` would fail later for want of a folder or a permission."""
    with _writing(path) as target, _draft_of(target):
        pass


@contextlib.contextmanager
def written_atomically(path: StrPath) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, and its permissions, only once it is whole."""
    with _writing(path) as target:
        _remove_abandoned_drafts(target)
        with _draft_of(target) as (draft, file):
            yield file
            file.flush()
            os.fsync(file.fileno())
            _copy_permissions(target, draft)
            draft.replace(target)


@contextlib.contextmanager
def _writing(path: StrPath) -> Iterator[Path]:
    """The file that `path` leads to. Failures in writing it become our errors."""
    overwriting.refuse_if_read(as_path(path))
    try:
        target = real_path(path)
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISREG(target.stat().st_mode):
                raise FileError(f"Cannot write {path}: it is not a regular file.")
        yield target
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error.strerror or error}.") from error


def _draft_prefix(target: Path) -> str:
    return f".{os.fsdecode(os.fsencode(target.name)[:200])}."  # a name has at most 255 bytes


@contextlib.contextmanager
def _draft_of(target: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """A new file beside the target. Its lock tells other saves that its writer is alive."""
    opener = functools.partial(os.open, mode=0o600 if target.exists() else 0o666)
    while True:
        draft = target.with_name(f"{_draft_prefix(target)}{secrets.token_hex(4)}.part")
        with open(draft, "xb", opener=opener) as file:
            try:
                with contextlib.suppress(OSError):  # without locks, no draft is ever removed
                    fcntl.flock(file, fcntl.LOCK_EX)
                if draft.exists():  # or another save removed it just before it was locked
                    yield draft, file
                    return
            finally:
                draft.unlink(missing_ok=True)


def _remove_abandoned_drafts(target: Path) -> None:
    """Remove what killed saves of this file left. A process loses its locks when it dies."""
    pattern = f"{glob.escape(_draft_prefix(target))}{'[0-9a-f]' * 8}.part"
    for draft in target.parent.glob(pattern):
        with contextlib.suppress(OSError):
            if draft.is_file():
                with draft.open("r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    draft.unlink()


def _copy_permissions(target: Path, draft: Path) -> None:
    """As far as there is a target, and the user and the file system may set them."""
    with contextlib.suppress(OSError):
        status = target.stat()
        os.chown(draft, -1, status.st_gid)
        os.chown(draft, status.st_uid, -1)
    with contextlib.suppress(OSError):
        shutil.copystat(target, draft)  # the mode, and access control lists too
    with contextlib.suppress(OSError):
        os.utime(draft)


def checked_size(path: Path, what: str) -> int:
    """The size of a file that should hold `what`, after ruling out the usual accidents.

    Every reader begins here, so this is also where a command learns what it must not overwrite.
    """
    overwriting.note_read(path, what)
    try:
        if path.exists() and not path.is_file():
            raise FileError(f"Cannot read {what} {path}: it is not a regular file.")
        with path.open("rb") as file:
            head = file.read(len(_LFS_POINTER))
            size = os.fstat(file.fileno()).st_size
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise FileError(f"Cannot read {what} {path}: {cause}.") from error
    if not size:
        raise FileError(f"Cannot read {what} {path}: the file is empty.")
    if head == _LFS_POINTER:
        raise FileError(f"{path} is a Git LFS pointer, not {what} itself. Run `git lfs pull`.")
    return size


def read_arrays(path: Path, what: str) -> dict[str, NDArray[Any]]:
    """From an .npz, or as "arr_0" from an .npy."""
    checked_size(path, what)
    damage = (zipfile.BadZipFile, zlib.error, tokenize.TokenError, SyntaxError, EOFError)
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        if all(isinstance(array, np.ndarray) for array in arrays.values()):
            return arrays
    except MemoryError as error:
        raise FileError(
            f"Cannot read {what}: the host has too little memory for {path}, or it is damaged."
        ) from error
    except (ValueError, OSError, RuntimeError, *damage) as error:
        if str(error).startswith("Object arrays"):
            raise FileError(
                f"Cannot read {what}: {path} holds Python objects, which only pickle could load. "
                "Save an array of numbers, such as array.astype('float32')."
            ) from None
    raise FileError(f"Cannot read {what}: {path} is not a whole .npy or .npz file of numbers.")
