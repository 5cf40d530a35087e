"""Write a graph as an ONNX file."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import cast

import numpy as np
import onnx
import onnx_ir as ir

from ipu_bridge.base.files import StrPath, written_atomically
from ipu_bridge.dialect.loops import capture_by_name

MAX_INLINE_BYTES = 2**31 - 2**27  # protobuf's limit, less room for the nodes
_SMALL_BYTES = 1024  # shapes and axes stay inline, where shape inference can read them


def export_onnx(model: ir.Model, path: StrPath, absolute: bool = False) -> None:
    """Weights go to `<path>.data` only if they would not fit in the file itself.

    The model refers to that file by its name, or by its whole path if `absolute`.
    """
    graph, proto = model.graph, skeleton(model)
    capture_by_name(proto.graph)
    tensors = [
        (proto.graph.initializer.add(name=name), value.const_value)
        for name, value in graph.initializers.items()
        if value.const_value is not None
    ]
    for node, written in zip(graph, proto.graph.node, strict=True):
        if _is_large_constant(node):
            attribute = written.attribute.add(name="value", type=onnx.AttributeProto.TENSOR)
            tensors.append((attribute.t, node.attributes["value"].as_tensor()))
    external = sum(tensor.nbytes for _, tensor in tensors) > MAX_INLINE_BYTES
    data_path = Path(f"{path}.data")
    with written_atomically(path) as file, contextlib.ExitStack() as stack:
        data_file = stack.enter_context(written_atomically(data_path)) if external else None
        for stored, tensor in tensors:
            stored.data_type = tensor.dtype
            stored.dims.extend(tensor.shape.numpy())
            if data_file is None or tensor.nbytes <= _SMALL_BYTES:
                stored.raw_data = tensor.tobytes()
            else:
                location = str(data_path.resolve()) if absolute else data_path.name
                point_to_file(stored, location, data_file.tell(), tensor.nbytes)
                data_file.write(np.ascontiguousarray(tensor.numpy()).data)
        file.write(proto.SerializeToString(deterministic=True))


def _is_large_constant(node: ir.Node) -> bool:
    value = node.attributes.get_tensor("value") if node.op_type == "Constant" else None
    return value is not None and value.dtype != ir.DataType.STRING and value.nbytes > _SMALL_BYTES


def skeleton(model: ir.Model) -> onnx.ModelProto:
    """The model without its initializers, and without the values of large Constant nodes."""
    graph = model.graph
    proto = onnx.ModelProto(ir_version=model.ir_version, producer_name=model.producer_name)
    for domain, version in model.opset_imports.items():
        proto.opset_import.add(domain=domain, version=version)
    proto.functions.extend(map(ir.serde.serialize_function, model.functions.values()))
    large = [(node, node.attributes.pop("value")) for node in graph if _is_large_constant(node)]
    try:
        view = ir.GraphView(graph.inputs, graph.outputs, nodes=graph, name=graph.name)
        ir.serde.serialize_graph_into(proto.graph, cast(ir.GraphViewProtocol, view))
    finally:
        for node, value in large:
            node.attributes.add(value)
    return proto


def point_to_file(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
