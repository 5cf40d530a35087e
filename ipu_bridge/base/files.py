"""Reading and writing users' files."""

from __future__ import annotations

import contextlib
import os
import secrets
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ipu_bridge.errors import FileError

StrPath = str | os.PathLike[str]

_LFS_POINTER = b"version https://git-lfs."


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise FileError(f"Expected the path of a file; got {path!r}.")
    return Path(path)


@contextlib.contextmanager
def written_atomically(path: StrPath) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole."""
    target = as_path(path).resolve()
    draft = target.parent / f".{target.name[:100]}.{secrets.token_hex(4)}.part"
    try:
        if target.exists() and not target.is_file():
            raise FileError(f"Cannot write {path}: it is not a regular file.")
        try:
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error.strerror or error}.") from error


def checked_size(path: Path, what: str) -> int:
    """The size of a file that should hold `what`, after ruling out the usual accidents."""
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
    except (ValueError, OSError, MemoryError, RuntimeError, *damage):
        pass
    raise FileError(f"Cannot read {what}: {path} is not a whole .npy or .npz file of numbers.")
