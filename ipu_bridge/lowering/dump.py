"""Write the graph after each pass as an ONNX file, for a viewer such as Netron."""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.files import written_atomically
from ipu_bridge.base.overwriting import refuse_if_read
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.loops import capture_by_name, with_bodies
from ipu_bridge.dialect.names import UniqueNames
from ipu_bridge.dialect.operators import GRAPHCORE, IR_VERSION, OPSET
from ipu_bridge.dialect.values import dims, dtype, is_absent, onnx_code, operands, origins, stored
from ipu_bridge.errors import FileError

_INLINE_BYTES = 1024  # shapes, axes and small vectors stay in the file, where a viewer shows them


class _Stored(NamedTuple):
    """Where the bytes of a large constant are."""

    data: Array  # held so that no other array gets its address
    file_name: str
    offset: int


class Dump:
    """Owns the files `NN-pass.onnx` and `NN-pass.data` in a folder, and never changes a graph.

    A large constant is stored once, in the `.data` file of the pass that made it. The files of
    later passes refer to that one.
    """

    def __init__(self, folder: Path, pass_names: Collection[str]) -> None:
        """Create the folder, and remove the files that an earlier dump left in it."""
        self._folder = folder
        self._count = 0
        self._stored: dict[Hashable, _Stored] = {}
        own_file = re.compile(rf"\d\d-({'|'.join(pass_names)})\.(onnx|data)")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            earlier = [path for path in folder.iterdir() if own_file.fullmatch(path.name)]
            for path in earlier:
                refuse_if_read(path)
            for path in earlier:
                path.unlink()
        except OSError as error:
            raise FileError(f"Cannot dump into {folder}: {error.strerror or error}.") from error

    def write(self, graph: ir.Graph, pass_name: str) -> Path:
        """Write the next file, even if the pass has broken the graph, and return its path."""
        stem = f"{self._count:02}-{pass_name}"
        self._count += 1
        names = _value_names(graph)
        proto = _without_constants(graph, names)
        capture_by_name(proto)
        constants = {name: data for v, name in names.items() if (data := stored(v)) is not None}
        self._store_large(constants.values(), f"{stem}.data")
        proto.initializer.extend(self._initializer(name, data) for name, data in constants.items())
        for value in filter(is_absent, names):  # it has no data to write, so it becomes an input
            kind = onnx_code(dtype(value))
            proto.input.append(helper.make_tensor_value_info(names[value], kind, dims(value)))
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(GRAPHCORE, 1)]
        model = helper.make_model(
            proto, opset_imports=opsets, ir_version=IR_VERSION, producer_name="ipu_bridge"
        )
        path = self._folder / f"{stem}.onnx"
        with written_atomically(path) as file:
            file.write(model.SerializeToString())
        return path

    def _store_large(self, constants: Collection[Array], file_name: str) -> None:
        large = {_identity(data): data for data in constants if data.nbytes > _INLINE_BYTES}
        new = {key: data for key, data in large.items() if key not in self._stored}
        if new:
            with written_atomically(self._folder / file_name) as file:
                for key, data in new.items():
                    self._stored[key] = _Stored(data, file_name, file.tell())
                    file.write(data.tobytes())

    def _initializer(self, name: str, data: Array) -> onnx.TensorProto:
        if data.nbytes <= _INLINE_BYTES:
            return numpy_helper.from_array(data, name)
        _, file_name, offset = self._stored[_identity(data)]
        tensor = onnx.TensorProto(name=name, dims=data.shape, data_type=onnx_code(data.dtype))
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, entry in (("location", file_name), ("offset", offset), ("length", data.nbytes)):
            tensor.external_data.add(key=key, value=str(entry))
        return tensor


def _identity(data: Array) -> Hashable:
    """A key that is equal for equal views of the same memory."""
    return data.ctypes.data, data.strides, data.shape, data.dtype


def _value_names(graph: ir.Graph) -> dict[ir.Value, str]:
    """A unique name for every value, which is the source's name where it has one."""
    unique = UniqueNames()
    names = {value: unique(value.name or "input") for value in graph.inputs}
    for scope in with_bodies(graph):
        names.update({value: unique("body_input") for value in scope.inputs if value not in names})
        inner = (value for node in scope for value in (*operands(node), *node.outputs))
        for value in (*scope.outputs, *inner):
            if value not in names:
                names[value] = unique(_preferred_name(value))
    return names


def _preferred_name(value: ir.Value) -> str:
    producer = value.producer()
    if producer is None:
        return value.name or "constant"
    if source_names := marks.SOURCE_NAMES.get(value):
        return source_names[-1] if value.is_graph_output() else source_names[0]
    return f"{origins(producer)[0].name}/{producer.op_type}"


def _without_constants(graph: ir.Graph, names: dict[ir.Value, str]) -> onnx.GraphProto:
    def described(value: ir.Value) -> onnx.ValueInfoProto:
        copy = ir.Value(name=names[value], type=value.type, shape=value.shape)
        return ir.serde.serialize_value(copy)

    def written(attribute: ir.Attr) -> onnx.AttributeProto:
        if attribute.type == ir.AttributeType.GRAPH:
            return helper.make_attribute(attribute.name, _without_constants(attribute.value, names))
        return ir.serde.serialize_attribute(attribute)

    proto = onnx.GraphProto(name=graph.name)
    proto.input.extend(map(described, graph.inputs))
    proto.output.extend(map(described, graph.outputs))
    unique = UniqueNames()
    for node in graph:
        proto.node.add(
            name=unique(origins(node)[0].name or node.op_type),
            domain=node.domain,
            op_type=node.op_type,
            input=["" if value is None else names[value] for value in node.inputs],
            output=[names[value] for value in node.outputs],
            attribute=map(written, node.attributes.values()),
            doc_string="From " + ", ".join(f"{o.op_type} {o.name!r}" for o in origins(node)),
        )
        proto.value_info.extend(described(v) for v in node.outputs if not v.is_graph_output())
    return proto
