"""The `.ipub` file, which docs/formats.md describes.

Whatever a release wrote must open in every later one, so each version keeps a reader of its own.
"""

from __future__ import annotations

import mmap
import struct
import zipfile
import zlib

import onnx_ir as ir
from google.protobuf.message import DecodeError

from ipu_bridge.base.collector import rare_collections
from ipu_bridge.base.files import StrPath, as_path, checked_size
from ipu_bridge.errors import CompileError, FileError
from ipu_bridge.executable.archive import version_1, version_2
from ipu_bridge.executable.archive.container import SUFFIX, Container
from ipu_bridge.executable.archive.writer import FORMAT_VERSION, save
from ipu_bridge.executable.executable import Executable

__all__ = ["load", "save"]

_READERS = {1: version_1.read, 2: version_2.read}
_DAMAGE = (
    zipfile.BadZipFile, zlib.error, struct.error, DecodeError, ir.serde.SerdeError, CompileError,
    ArithmeticError, EOFError, LookupError, OSError, RuntimeError, TypeError, ValueError,
    AttributeError,
)  # fmt: skip


@rare_collections()
def load(path: StrPath) -> Executable:
    checked_size(as_path(path), "the executable")
    with as_path(path).open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if mapped[:2] != b"PK":
            raise FileError(
                f"{path} is not an {SUFFIX} file. Use ipu_bridge.compile for a source model."
            )
        try:
            with zipfile.ZipFile(file) as archive:
                container = Container(archive, mapped, str(path))
                if (version := container.manifest["format_version"]) > FORMAT_VERSION:
                    raise FileError(
                        f"{path} has format version {version}, which is newer than this release's "
                        f"{FORMAT_VERSION}. Upgrade ipu_bridge."
                    )
                return _READERS[version](container)
        except _DAMAGE as error:
            cause = str(error).partition("\n")[0][:200] or type(error).__name__
            raise FileError(
                f"{path} is truncated or damaged ({cause}). Copy or save it again."
            ) from error
