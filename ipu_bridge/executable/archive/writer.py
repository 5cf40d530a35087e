"""Write the current version of the `.ipub` file."""

from __future__ import annotations

import dataclasses
import json
import struct
import zipfile
from collections.abc import Mapping
from typing import IO, Any, cast

import onnx_ir as ir
import xxhash

from ipu_bridge.base import popart_options
from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.files import StrPath, written_atomically
from ipu_bridge.dialect.marks import WideOperation
from ipu_bridge.dialect.values import onnx_code, origins, stored
from ipu_bridge.dialect.wide import wide_operations
from ipu_bridge.executable.archive.container import LOCAL_HEADER, MANIFEST, WEIGHTS
from ipu_bridge.executable.constants import as_bytes, digest
from ipu_bridge.executable.executable import (
    AnySegment,
    Entry,
    Executable,
    HostSegment,
    RowSegment,
    Variant,
)
from ipu_bridge.executable.onnx_export import point_to_file, skeleton

FORMAT_VERSION = 2
_ALIGNMENT = 64
_ZIP64_EXTRA_BYTES = 20
_PADDING_FIELD = 0xD935  # the extra field that zipalign uses


def save(
    executable: Executable,
    path: StrPath,
    more_fields: Mapping[str, Any] | None = None,
    more_members: Mapping[str, bytes] | None = None,
) -> None:
    """The last two are for what is built on an executable: fields of the manifest, and files."""
    with written_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        with archive.open(_aligned_first_member(WEIGHTS), "w", force_zip64=True) as weights:
            contents = _Contents(weights)
            manifest = {**contents.manifest(executable), **(more_fields or {})}
        members = {**contents.graphs, **(more_members or {})}
        members[MANIFEST] = json.dumps(manifest, sort_keys=True).encode()
        for name, data in members.items():
            archive.writestr(_member(name), data, zipfile.ZIP_DEFLATED)


def _member(name: str) -> zipfile.ZipInfo:
    """A member dated 1980 and from no particular system, so that saving is reproducible."""
    member = zipfile.ZipInfo(name)
    member.create_system, member.external_attr = 3, 0o644 << 16
    return member


def _aligned_first_member(name: str) -> zipfile.ZipInfo:
    member = _member(name)
    padding = -(LOCAL_HEADER.size + len(name) + _ZIP64_EXTRA_BYTES + 4) % _ALIGNMENT
    member.extra = struct.pack("<HH", _PADDING_FIELD, padding) + bytes(padding)
    return member


class _Contents:
    """Describes an executable, writes each distinct tensor once, and collects the graphs."""

    def __init__(self, weights: IO[bytes]) -> None:
        self._weights, self._length, self._checksum = weights, 0, xxhash.xxh3_128()
        self._offsets: dict[bytes, int] = {}
        self.graphs: dict[str, bytes] = {}

    def manifest(self, executable: Executable) -> dict[str, Any]:
        entries = [self._entry(name, entry) for name, entry in executable.entries.items()]
        variables = [self._variable(name, data) for name, data in executable.variables.items()]
        return {
            "format": "ipu_bridge",
            "format_version": FORMAT_VERSION,
            "options": popart_options.stored(executable.options),
            "entries": entries,
            "variables": variables,
            "weights_xxh3_128": self._checksum.hexdigest(),
        }

    def _offset(self, data: Array) -> int:
        raw = as_bytes(data)
        if (key := digest(raw)) not in self._offsets:
            self._offsets[key] = self._length
            for chunk in (raw.data, bytes(-raw.size % _ALIGNMENT)):
                self._weights.write(chunk)
                self._checksum.update(chunk)
                self._length += len(chunk)
        return self._offsets[key]

    def _variable(self, name: str, data: Array) -> dict[str, Any]:
        offset = self._offset(data) if as_bytes(data).any() else None
        return {"name": name, "dtype": data.dtype.name, "shape": data.shape, "offset": offset}

    def _entry(self, name: str, entry: Entry) -> dict[str, Any]:
        batching = entry.batching
        return {
            "name": name,
            "signature": entry.signature.to_json(),
            "convention": entry.convention.to_json(),
            "micro_batches": batching.micro_batches,
            "batch_size": batching.batch_size,
            "buckets": list(map(dataclasses.asdict, batching.dimensions)),
            "pad_values": batching.pad_values,
            "is_stateful": batching.is_stateful,
            "variants": list(map(self._variant, entry.variants)),
        }

    def _variant(self, variant: Variant) -> dict[str, Any]:
        cuts = [
            {"output": output, "axis": axis, "dimension": dimension, **rule._asdict()}
            for output, axis, dimension, rule in variant.cuts
        ]
        return {
            "signature": variant.signature.to_json(),
            "segments": list(map(self._segment, variant.segments)),
            "plan": variant.report.to_json(),
            "layers": variant.layers,
            "cuts": cuts,
        }

    def _segment(self, segment: AnySegment) -> dict[str, Any]:
        if isinstance(segment, RowSegment):
            variants = list(map(self._variant, segment.variants))
            return {"kind": "rows", "ports": segment.ports.to_json(), "variants": variants}
        described = {"graph": self._graph(segment.model), "ports": segment.ports.to_json()}
        if isinstance(segment, HostSegment):
            return described | {"kind": "host", "micro_batches": segment.micro_batches}
        graph = segment.model.graph
        return described | {
            "kind": "device",
            "state": segment.state,
            "origins": [origins(node)[0] for node in graph],
            "wide_operations": [self._wide_operation(*found) for found in wide_operations(graph)],
            **dataclasses.asdict(segment.placement),
        }

    def _graph(self, model: ir.Model) -> str:
        """The name of the member that will hold it."""
        proto = skeleton(model)
        for name, value in model.graph.initializers.items():
            tensor, data = proto.graph.initializer.add(), stored(value)
            if data is None or data.dtype.kind in "OSUT":  # strings have no fixed size
                ir.serde.serialize_tensor_into(tensor, cast(ir.TensorProtocol, value.const_value))
            else:
                tensor.data_type = onnx_code(data.dtype)
                tensor.dims.extend(data.shape)
                point_to_file(tensor, WEIGHTS, self._offset(data), data.nbytes)
            tensor.name = name
        member = f"graph.{len(self.graphs)}.onnx" if self.graphs else "graph.onnx"
        self.graphs[member] = proto.SerializeToString(deterministic=True)
        return member

    def _wide_operation(
        self, operation: WideOperation, operands: list[ir.Value | Array]
    ) -> dict[str, Any]:
        described = [x.name if isinstance(x, ir.Value) else self._variable("", x) for x in operands]
        return operation._asdict() | {"operands": described}
