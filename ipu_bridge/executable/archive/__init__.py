"""The `.ipub` file, which docs/formats.md describes.

Whatever a release wrote must open in every later one, so each version keeps a reader of its own.
"""

from __future__ import annotations

import contextlib
import mmap
import struct
import zipfile
import zlib
from collections.abc import Iterator

import onnx_ir as ir
from google.protobuf.message import DecodeError

from ipu_bridge.base.collector import rare_collections
from ipu_bridge.base.files import StrPath, as_path, checked_size
from ipu_bridge.errors import CompileError, FileError
from ipu_bridge.executable.archive import version_1, version_2
from ipu_bridge.executable.archive.container import GENERATOR, SUFFIX, Container
from ipu_bridge.executable.archive.writer import FORMAT_VERSION, save
from ipu_bridge.executable.executable import Executable

__all__ = ["holds_generator", "load", "opened", "read", "save"]

_READERS = {1: version_1.read, 2: version_2.read}
_DAMAGE = (
    zipfile.BadZipFile, zlib.error, struct.error, DecodeError, ir.serde.SerdeError, CompileError,
    ArithmeticError, EOFError, LookupError, OSError, RuntimeError, TypeError, ValueError,
    AttributeError,
)  # fmt: skip


def load(path: StrPath) -> Executable:
    with opened(path) as container:
        if GENERATOR in container.manifest:
            raise FileError(
                f"{path} holds a generator. Open it with ipu_bridge.Generator.load, or run it "
                "with `ipu-bridge generate`."
            )
        return read(container)


def holds_generator(path: StrPath) -> bool:
    with opened(path) as container:
        return GENERATOR in container.manifest


@rare_collections()
def read(container: Container) -> Executable:
    return _READERS[container.manifest["format_version"]](container)


@contextlib.contextmanager
def opened(
    path: StrPath, way_out: str = "Use ipu_bridge.compile for a source model"
) -> Iterator[Container]:
    """Whatever goes wrong in reading it is reported as damage. `way_out` is for a foreign file."""
    checked_size(as_path(path), "the executable")
    with as_path(path).open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if mapped[:2] != b"PK":
            raise FileError(f"{path} is not an {SUFFIX} file. {way_out}.")
        try:
            with zipfile.ZipFile(file) as archive:
                container = Container(archive, mapped, str(path))
                if (version := container.manifest["format_version"]) > FORMAT_VERSION:
                    raise FileError(
                        f"{path} has format version {version}, which is newer than this release's "
                        f"{FORMAT_VERSION}. Upgrade ipu_bridge."
                    )
                yield container
        except _DAMAGE as error:
            cause = str(error).partition("\n")[0][:200] or type(error).__name__
            raise FileError(
                f"{path} is truncated or damaged ({cause}). Copy or save it again."
            ) from error
