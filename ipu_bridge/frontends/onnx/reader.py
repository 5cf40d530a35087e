"""Read an ONNX model, and refuse one that is damaged."""

from __future__ import annotations

import copy
import functools
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from ipu_bridge.base.files import checked_size
from ipu_bridge.dialect.traversal import subgraphs
from ipu_bridge.errors import FileError
from ipu_bridge.frontends.onnx.external_data import ExternalData

OLDEST_OPSET = 7
MAX_FILE_BYTES = 2**31  # protobuf's own limit; larger models use external data
MAX_INLINED_NODES = 500_000


def from_file(path: Path, weightless: bool = False) -> ir.Model:
    if checked_size(path, "the model") >= MAX_FILE_BYTES:
        raise FileError(f"{path} is not an ONNX model: those are below 2 GiB, with external data.")
    return from_proto(_parse(path.read_bytes(), str(path)), path, weightless)


def from_bytes(data: bytes, weightless: bool = False) -> ir.Model:
    return from_proto(_parse(data, "The data"), weightless=weightless)


def _parse(data: bytes, label: str) -> onnx.ModelProto:
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError as error:
        if "alloc" in str(error).lower():  # how protobuf says that memory ran out
            raise MemoryError from error
        raise FileError(f"{label} is not an ONNX model, or is truncated or damaged.") from error


def from_proto(
    proto: onnx.ModelProto, path: Path | None = None, weightless: bool = False
) -> ir.Model:
    """The result shares nothing with `proto`, which is left as it was.

    With `weightless`, initializers whose external data is missing become absent weights.
    """
    label = str(path or "The model")
    if not proto.graph.output:
        raise FileError(f"{label} is empty or not an ONNX model: it has no graph with outputs.")
    if not proto.opset_import:
        raise FileError(f"{label} names no opset: it is truncated, or not an ONNX model.")
    if proto.graph.sparse_initializer:
        raise FileError(f"{label} has sparse initializers. Export it with dense weights.")
    try:
        model = ir.serde.deserialize_model(_without_map_types(proto))
        for info, value in zip(proto.graph.input, model.graph.inputs, strict=True):
            ir.serde.deserialize_value_info_proto(info, value)  # over a vaguer entry as an output
        for graph in _graphs(model):
            _check_intact(graph, label)
            _normalize(graph, label)
        _limit_inlining(model, label)
        _load_tensors(model, ExternalData(path), label, weightless)
    except (ir.serde.SerdeError, ValueError, TypeError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, MemoryError):
            raise cause from None
        raise FileError(f"{label} is not a valid ONNX model: {cause}") from error
    return model


def _without_map_types(proto: onnx.ModelProto) -> onnx.ModelProto:
    """onnx-ir has no maps, such as a classifier's scores by label, so they are left untyped."""

    def maps(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
        return [
            info
            for info in (*graph.output, *graph.value_info)
            if info.type.HasField("map_type")
            or info.type.sequence_type.elem_type.HasField("map_type")
        ]

    if maps(proto.graph):
        proto = copy.deepcopy(proto)
        for info in maps(proto.graph):
            info.ClearField("type")
    return proto


def _graphs(model: ir.Model) -> list[ir.Graph]:
    return [model.graph, *(function.graph for function in model.functions.values())]


def _check_intact(graph: ir.Graph, label: str) -> None:
    values = [*graph.inputs, *graph.outputs, *graph.initializers.values()]
    texts: list[object] = [graph.name, *graph.opset_imports]
    for node in graph.all_nodes():
        texts += [node.name, node.op_type, node.domain, *node.attributes]
        if any(a.type == ir.AttributeType.UNDEFINED for a in node.attributes.values()):
            raise FileError(f"{label} is damaged: an attribute of {node.op_type!r} has no type.")
        values += filter(None, (*node.inputs, *node.outputs))
    # Protobuf hands over text that is not UTF-8 as bytes.
    if any(isinstance(text, bytes) for text in (*texts, *(value.name for value in values))):
        raise FileError(f"{label} is damaged: a name in it is not UTF-8 text.")


def _normalize(graph: ir.Graph, label: str) -> None:
    if "ai.onnx" in graph.opset_imports:
        graph.opset_imports[""] = graph.opset_imports.pop("ai.onnx")
    newest = onnx.defs.onnx_opset_version()
    opset = graph.opset_imports.get("", newest)
    if opset < OLDEST_OPSET:
        raise FileError(
            f"{label} uses opset {opset}; the oldest supported is {OLDEST_OPSET}. "
            "Upgrade it with onnx.version_converter."
        )
    if opset > newest:
        raise FileError(
            f"{label} uses opset {opset}; the installed onnx package knows up to {newest}. "
            "Upgrade that package, or export with an older opset."
        )
    # An input that has an initializer is a weight: older exporters list every weight as both.
    graph.inputs[:] = [value for value in graph.inputs if value.const_value is None]
    if not _is_sorted(graph):
        graph.sort()


def _is_sorted(graph: ir.Graph) -> bool:
    pending = {value for node in graph for value in node.outputs}
    for node in graph:
        inner = (n for body in subgraphs(node) for n in body.all_nodes())
        if any(not pending.isdisjoint(reader.inputs) for reader in (node, *inner)):
            return False
        pending.difference_update(node.outputs)
    return True


def _limit_inlining(model: ir.Model, label: str) -> None:
    """Functions that each call the next twice would take for ever to inline."""

    @functools.cache
    def size(graph: ir.Graph) -> int:
        callees = (model.functions.get(node.op_identifier()) for node in graph.all_nodes())
        return sum(1 if callee is None else 1 + size(callee.graph) for callee in callees)

    try:
        if model.functions and size(model.graph) > MAX_INLINED_NODES:
            raise FileError(f"{label} has over {MAX_INLINED_NODES:,} nodes, functions inlined.")
    except RecursionError:
        raise FileError(f"{label} has functions that call each other without end.") from None


def _load_tensors(model: ir.Model, external: ExternalData, label: str, weightless: bool) -> None:
    """Decode each tensor once. Nothing then refers to the protobuf, so its memory is freed."""

    def loaded(tensor: ir.TensorProtocol, name: str | None) -> ir.TensorProtocol:
        if isinstance(tensor, ir.ExternalTensor):
            return ir.Tensor(external.read(tensor), name=name)
        if tensor.dtype == ir.DataType.STRING:
            return tensor
        try:
            data = tensor.numpy() if _has_data(tensor) else None  # onnx-ir would give zeros
        except (ValueError, AssertionError):
            data = None
        if data is None or data.shape != tuple(tensor.shape):
            kind = f"{tensor.dtype.name.lower()} {tensor.shape}"
            raise FileError(f"{label} is damaged: the data of {name!r} does not fill {kind}.")
        return ir.Tensor(data, name=name)

    for top in _graphs(model):
        for graph in (top, *top.subgraphs()):
            for name, value in graph.initializers.items():
                if weightless and (absent := external.absent(value.const_value)) is not None:
                    value.const_value = absent
                elif value.const_value is not None:
                    value.const_value = loaded(value.const_value, name)
            for node in list(graph):
                stored = node.attributes.get("value") if node.op_type == "Constant" else None
                if weightless and stored and (absent := external.absent(stored.value)) is not None:
                    _replace_by_initializer(graph, node, absent)
                    continue
                for name, attribute in list(node.attributes.items()):
                    if attribute.type == ir.AttributeType.TENSOR and attribute.value is not None:
                        tensor = loaded(attribute.value, node.name or node.outputs[0].name)
                        node.attributes[name] = ir.AttrTensor(name, tensor)


def _replace_by_initializer(graph: ir.Graph, constant: ir.Node, tensor: ir.TensorProtocol) -> None:
    (result,) = constant.outputs
    weight = ir.Value(name=result.name, const_value=tensor)
    weight.type, weight.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
    result.replace_all_uses_with(weight, replace_graph_outputs=True)
    graph.remove(constant, safe=True)
    graph.register_initializer(weight)


def _has_data(tensor: ir.TensorProtocol) -> bool:
    proto = tensor.raw
    typed = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data")
    return not tensor.size or proto.HasField("raw_data") or any(getattr(proto, f) for f in typed)
