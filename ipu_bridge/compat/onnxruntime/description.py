"""A model's ports and metadata, in the form that ONNX Runtime gives them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import onnx

from ipu_bridge.compat.missing import Adapter
from ipu_bridge.dialect.values import onnx_code
from ipu_bridge.interface.signature import TensorSpec

_LARGEST_SHAPE_OPERAND = 256  # elements; inference needs no values of larger weights
_FIRST_OVERRIDABLE_IR = 4  # before it, every weight had to be listed as an input


@dataclass(frozen=True)
class NodeArg(Adapter):
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata(Adapter):
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Description:
    inputs: Mapping[str, NodeArg]
    overridable: Mapping[str, NodeArg]
    outputs: Mapping[str, NodeArg]
    metadata: ModelMetadata


def describe(proto: onnx.ModelProto, sizes: Mapping[str, int]) -> Description:
    """`sizes` fixes dimensions by name. The model's large weights are cleared."""
    graph = proto.graph
    names = set()
    for info in (*graph.input, *graph.value_info, *graph.output):
        for dim in info.type.tensor_type.shape.dim:
            names.add(dim.dim_param)
            if dim.dim_param in sizes:
                dim.dim_value = sizes[dim.dim_param]
            elif dim.dim_value < 0:
                dim.Clear()
    for tensor in graph.initializer:
        if math.prod(tensor.dims) > _LARGEST_SHAPE_OPERAND:
            tensor.ClearField("raw_data")
    outputs = graph.output
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        outputs = onnx.shape_inference.infer_shapes(proto).graph.output
    weights = {tensor.name for tensor in graph.initializer}
    overridable = weights if proto.ir_version >= _FIRST_OVERRIDABLE_IR else set()
    metadata = ModelMetadata(
        proto.producer_name,
        graph.name,
        graph.doc_string,
        proto.domain,
        proto.doc_string,
        proto.model_version if proto.HasField("model_version") else 2**63 - 1,
        {entry.key: entry.value for entry in proto.metadata_props},
    )
    return Description(
        {x.name: _node_arg(x, names) for x in graph.input if x.name not in weights},
        {x.name: _node_arg(x, names) for x in graph.input if x.name in overridable},
        {y.name: _node_arg(y, names) for y in outputs},
        metadata,
    )


def compiled_port(spec: TensorSpec, declared: Mapping[str, NodeArg]) -> NodeArg:
    """The port as the file has it, unless an option such as `preprocess` has made it another."""
    kind = "" if spec.dtype is None else f"tensor({_element_text(onnx_code(spec.dtype))})"
    known = declared.get(spec.name)
    if known and (kind in ("", known.type) or known.type.startswith(("seq", "map", "optional"))):
        return known
    return NodeArg(spec.name, kind, list(spec.shape or ()))


def _node_arg(info: onnx.ValueInfoProto, names: Collection[str]) -> NodeArg:
    """Inference makes up names for unknown sizes, so only the file's own `names` are kept."""

    def size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
        if dim.HasField("dim_value"):
            return dim.dim_value
        return dim.dim_param if dim.dim_param and dim.dim_param in names else None

    shape = list(map(size, info.type.tensor_type.shape.dim))
    return NodeArg(info.name, _type_text(info.type), shape)


def _type_text(kind: onnx.TypeProto) -> str:
    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_text(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_text(kind.optional_type.elem_type)})"
        case "map_type":
            key, value = kind.map_type.key_type, kind.map_type.value_type
            return f"map({_element_text(key)},{_type_text(value)})"
    return f"tensor({_element_text(kind.tensor_type.elem_type)})"


def _element_text(code: int) -> str:
    return onnx.TensorProto.DataType.Name(code).lower()
