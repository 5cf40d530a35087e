"""Write a graph as an ONNX file."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import cast

import numpy as np
import onnx
import onnx_ir as ir

from ipu_bridge.base.files import StrPath, written_atomically
from ipu_bridge.dialect.values import is_trainable

MAX_INLINE_BYTES = 2**31 - 2**27  # protobuf's limit, less room for the nodes
_SMALL_BYTES = 1024  # shapes and axes stay inline, where shape inference can read them


def export_onnx(model: ir.Model, path: StrPath, absolute: bool = False) -> None:
    """Weights go to `<path>.data` only if they would not fit in the file itself.

    The model refers to that file by its name, or by its whole path if `absolute`.
    """
    graph = model.graph
    weights = {n: v.const_value for n, v in graph.initializers.items() if v.const_value is not None}
    proto = skeleton(model)
    external = sum(tensor.nbytes for tensor in weights.values()) > MAX_INLINE_BYTES
    data_path = Path(f"{path}.data")
    with written_atomically(path) as file, contextlib.ExitStack() as stack:
        data_file = stack.enter_context(written_atomically(data_path)) if external else None
        for name, tensor in weights.items():
            stored = proto.graph.initializer.add(name=name, data_type=tensor.dtype)
            stored.dims.extend(tensor.shape.numpy())
            if data_file is None or tensor.nbytes <= _SMALL_BYTES:
                stored.raw_data = tensor.tobytes()
            else:
                location = str(data_path.resolve()) if absolute else data_path.name
                point_to_file(stored, location, data_file.tell(), tensor.nbytes)
                data_file.write(np.ascontiguousarray(tensor.numpy()).data)
        if any(map(is_trainable, graph.initializers.values())):
            _keep_only_variables_as_initializers(graph, proto.graph)
        file.write(proto.SerializeToString(deterministic=True))


def skeleton(model: ir.Model) -> onnx.ModelProto:
    """The model without its initializers."""
    graph = model.graph
    proto = onnx.ModelProto(ir_version=model.ir_version, producer_name=model.producer_name)
    for domain, version in model.opset_imports.items():
        proto.opset_import.add(domain=domain, version=version)
    proto.functions.extend(map(ir.serde.serialize_function, model.functions.values()))
    view = ir.GraphView(graph.inputs, graph.outputs, nodes=graph, name=graph.name)
    ir.serde.serialize_graph_into(proto.graph, cast(ir.GraphViewProtocol, view))
    return proto


def _keep_only_variables_as_initializers(graph: ir.Graph, proto: onnx.GraphProto) -> None:
    """PopART trains every initializer, epsilons and masks included."""
    nodes = []
    for index in reversed(range(len(proto.initializer))):
        name = proto.initializer[index].name
        if not is_trainable(graph.initializers[name]):
            nodes.append(
                onnx.helper.make_node("Constant", [], [name], value=proto.initializer.pop(index))
            )
    nodes += proto.node
    del proto.node[:]
    proto.node.extend(nodes)


def point_to_file(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
