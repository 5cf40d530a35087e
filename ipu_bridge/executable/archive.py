"""The `.ipub` file: a ZIP archive of a manifest, an ONNX graph and its weights.

docs/formats.md describes it. Whatever a release wrote must open in every later one.
"""

from __future__ import annotations

import dataclasses
import json
import math
import mmap
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import xxhash
from google.protobuf.message import DecodeError

from ipu_bridge.base.collector import collection_paused
from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.files import StrPath, as_path, checked_size, written_atomically
from ipu_bridge.base.options import Options
from ipu_bridge.dialect.layers import Layer
from ipu_bridge.dialect.values import dims, dtype, stored
from ipu_bridge.dialect.verify import verify
from ipu_bridge.errors import CompileError, FileError, OptionError
from ipu_bridge.executable.executable import Executable
from ipu_bridge.executable.onnx_export import point_to_file, skeleton
from ipu_bridge.interface.signature import Signature
from ipu_bridge.planner.report import Report

SUFFIX = ".ipub"
FORMAT_VERSION = 1
_MANIFEST, _GRAPH, _WEIGHTS = "manifest.json", "graph.onnx", "weights.bin"
_ALIGNMENT = 64
_LOCAL_HEADER = struct.Struct("<26xHH")  # a member's, up to the lengths of its name and extra field
_ZIP64_EXTRA_BYTES = 20
_PADDING_FIELD = 0xD935  # the extra field that zipalign uses
_DAMAGE = (
    zipfile.BadZipFile, zlib.error, struct.error, DecodeError, ir.serde.SerdeError, CompileError,
    OptionError, ArithmeticError, EOFError, LookupError, OSError, RuntimeError, TypeError,
    ValueError, AttributeError,
)  # fmt: skip


def save(executable: Executable, path: StrPath) -> None:
    graph, checksum = skeleton(executable.model), xxhash.xxh3_128()
    with written_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        member = _member(_WEIGHTS)
        used = _LOCAL_HEADER.size + len(_WEIGHTS) + _ZIP64_EXTRA_BYTES + 4
        member.extra = struct.pack("<HH", _PADDING_FIELD, -used % _ALIGNMENT) + bytes(
            -used % _ALIGNMENT
        )
        with archive.open(member, "w", force_zip64=True) as weights:
            for chunk in _weights(executable.model.graph, graph):
                weights.write(chunk)
                checksum.update(chunk)
        manifest = {
            "format": "ipu_bridge",
            "format_version": FORMAT_VERSION,
            "signature": executable.signature.to_json(),
            "options": dataclasses.asdict(executable.options),
            "plan": executable.report.to_json(),
            "layers": executable.layers,
            "weights_xxh3_128": checksum.hexdigest(),
        }
        archive.writestr(_member(_GRAPH), graph.SerializeToString(deterministic=True))
        archive.writestr(_member(_MANIFEST), json.dumps(manifest, sort_keys=True))


def _member(name: str) -> zipfile.ZipInfo:
    """Dated 1980 and from no particular system, so that saving is reproducible."""
    member = zipfile.ZipInfo(name)
    member.create_system, member.external_attr = 3, 0o644 << 16
    return member


def _weights(graph: ir.Graph, proto: onnx.ModelProto) -> Iterator[Any]:
    """The bytes of the weights file; each weight's place is added to `proto`."""
    offset = 0
    for name, value in graph.initializers.items():
        data = np.ascontiguousarray(stored(value)).reshape(-1).view(np.uint8)
        tensor = proto.graph.initializer.add(name=name, data_type=value.dtype, dims=dims(value))
        point_to_file(tensor, _WEIGHTS, offset, data.nbytes)
        yield data.data
        yield bytes(-data.nbytes % _ALIGNMENT)
        offset += data.nbytes + -data.nbytes % _ALIGNMENT


@collection_paused()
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
                return _read(archive, mapped, str(path))
        except _DAMAGE as error:
            cause = str(error).partition("\n")[0][:200] or type(error).__name__
            raise FileError(
                f"{path} is truncated or damaged ({cause}). Copy or save it again."
            ) from error


def _read(archive: zipfile.ZipFile, mapped: mmap.mmap, path: str) -> Executable:
    if _MANIFEST not in archive.namelist():
        raise FileError(f"{path} is not an {SUFFIX} file, or is damaged: it has no {_MANIFEST}.")
    if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
        raise FileError(
            f"{path} is damaged, or was packed again with compression, so it cannot be mapped."
        )
    manifest = json.loads(archive.read(_MANIFEST))
    if manifest["format"] != "ipu_bridge":
        raise FileError(f"{path} is not an {SUFFIX} file.")
    if manifest["format_version"] > FORMAT_VERSION:
        raise FileError(
            f"{path} has format version {manifest['format_version']}, which is newer than this "
            f"release's {FORMAT_VERSION}. Upgrade ipu_bridge."
        )
    member = archive.getinfo(_WEIGHTS)
    start = (
        member.header_offset
        + _LOCAL_HEADER.size
        + sum(_LOCAL_HEADER.unpack_from(mapped, member.header_offset))
    )
    weights = np.frombuffer(mapped, np.uint8, member.file_size, start)
    if xxhash.xxh3_128_hexdigest(weights.data) != manifest["weights_xxh3_128"]:
        raise ValueError("the weights do not match their checksum")
    model = _model(onnx.ModelProto.FromString(archive.read(_GRAPH)), weights)
    return _executable(model, manifest)


def _model(proto: onnx.ModelProto, weights: Array) -> ir.Model:
    model = ir.serde.deserialize_model(proto)
    for value in model.graph.initializers.values():
        offset, count = value.const_value.offset, math.prod(dims(value))  # type: ignore[union-attr]
        data = np.frombuffer(weights, dtype(value), count, offset or 0).reshape(dims(value))
        value.const_value = ir.Tensor(data, name=value.name)
    verify(model.graph)
    return model


def _executable(model: ir.Model, manifest: Mapping[str, Any]) -> Executable:
    return Executable(
        model,
        Signature.from_json(manifest["signature"]),
        Options(**manifest["options"]),
        tuple(Layer(*row) for row in manifest["layers"]),
        Report.from_json(manifest["plan"]),
    )
