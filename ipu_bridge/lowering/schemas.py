"""What ONNX itself knows about a source operator: its function body, result types and values."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx import defs, helper, numpy_helper

from ipu_bridge.base.dtypes import Array, Dims, DType
from ipu_bridge.dialect.standard import quiet_session_options
from ipu_bridge.dialect.values import constant, dims, dtype, onnx_code
from ipu_bridge.lowering.registry import Item

Inputs = Sequence[ir.Value | None]

# What ONNX raises for a node that is not valid. Its C++ errors arrive as the built-in types.
_REJECTIONS = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    ir.serde.SerdeError,
    ValueError,
    IndexError,
    RuntimeError,
)


@functools.lru_cache(maxsize=1024)
def schema(domain: str, op_type: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, opset, domain)
    except defs.SchemaError:
        return None


def has_function_body(definition: defs.OpSchema) -> bool:
    return definition.has_function or definition.has_context_dependent_function  # type: ignore[attr-defined]


def function_body(
    definition: defs.OpSchema,
    opset: int,
    node: ir.Node,
    inputs: Inputs,
    attrs: Mapping[str, ir.Attr],
) -> ir.Function | None:
    """ONNX's definition of the operator in simpler ones, with the schema's default attributes."""

    def closest(versions: Sequence[int]) -> int:
        return max((v for v in versions if v <= opset), default=min(versions))

    defaults = {
        name: ir.serde.deserialize_attribute(attribute.default_value)
        for name, attribute in definition.attributes.items()
        if attribute.default_value.name
    }
    if versions := definition.context_dependent_function_opset_versions:  # type: ignore[attr-defined]
        probe = _probe(node, inputs, {**defaults, **attrs}).SerializeToString()
        types = [(_type(v) if v else onnx.TypeProto()).SerializeToString() for v in inputs]
        serialized = definition.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            closest(versions), probe, types
        )
    elif versions := definition.function_opset_versions:  # type: ignore[attr-defined]
        serialized = definition.get_function_with_opset_version(closest(versions))  # type: ignore[attr-defined]
    else:
        return None
    body = onnx.FunctionProto.FromString(serialized)
    if not body.node:
        return None
    function = ir.serde.deserialize_function(body)
    function.attributes.update(defaults)
    return function


def result_types(
    definition: defs.OpSchema, node: ir.Node, inputs: Inputs, attrs: Mapping[str, ir.Attr]
) -> list[tuple[DType, Dims] | None]:
    """For each result its dtype and shape, where ONNX's inference finds a static one."""
    try:
        probe = _probe(node, inputs, attrs)
        found = _infer(definition, probe, dict(zip(probe.input, inputs, strict=True)), {})
    except _REJECTIONS:
        return [None] * len(node.outputs)
    tensors = {name: kind for name, kind in found.items() if kind.HasField("tensor_type")}
    infos = (
        helper.make_value_info(name, tensors.get(name, onnx.TypeProto())) for name in probe.output
    )
    return [static_type(ir.serde.deserialize_value_info_proto(info, None)) for info in infos]


def schema_fault(
    definition: defs.OpSchema,
    opsets: Mapping[str, int],
    node: ir.Node,
    inputs: Sequence[Item],
    attrs: Mapping[str, ir.Attr],
    captured: Mapping[str, Item],
) -> str | None:
    """Why ONNX rejects the node with these inputs, if it does.

    `captured` holds, by name, the outer values that the node's subgraphs read.
    """
    try:
        probe = _probe(node, inputs, attrs)
        given = {**captured, **dict(zip(probe.input, inputs, strict=True))}
        _infer(definition, probe, given, opsets)
    except _REJECTIONS as error:
        # ONNX prefixes its messages with tags, such as [ShapeInferenceError].
        return " ".join(re.sub(r"\[\w+Error\]", "", str(error)).split()).rstrip(".")
    return None


def _infer(
    definition: defs.OpSchema,
    probe: onnx.NodeProto,
    given: Mapping[str, Item],
    opsets: Mapping[str, int],
) -> dict[str, onnx.TypeProto]:
    """Check the node against its schema, and infer the types of its results."""
    types = {name: _type(item) for name, item in given.items() if item is not None}
    small = {
        name: numpy_helper.from_array(data)
        for name, item in given.items()
        if isinstance(item, ir.Value) and (data := constant(item)) is not None and data.size <= 64
    }
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    return onnx.shape_inference.infer_node_outputs(definition, probe, types, small, None, imports)


def static_type(value: ir.Value) -> tuple[DType, Dims] | None:
    """A value's dtype and shape, if it is declared as a tensor of a static shape."""
    if (
        isinstance(value.type, ir.TensorType)
        and value.shape is not None
        and value.shape.is_static()
    ):
        return dtype(value), dims(value)
    return None


def run_on_constants(
    definition: defs.OpSchema, node: ir.Node, inputs: Inputs, attrs: Mapping[str, ir.Attr]
) -> list[Array | None]:
    """Evaluate a node whose inputs are all constants, with ONNX Runtime."""
    probe = _probe(node, inputs, attrs)
    constants = [
        numpy_helper.from_array(data, name)
        for name, value in zip(probe.input, inputs, strict=True)
        if (data := constant(value)) is not None
    ]
    names = [name for name in probe.output if name]
    outputs = [onnx.ValueInfoProto(name=name) for name in names]
    graph = helper.make_graph([probe], "fold", [], outputs, constants)
    opsets = [helper.make_opsetid(node.domain, definition.since_version)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = quiet_session_options(threads=1, optimize=False)
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    found = dict(zip(names, session.run(None, {}), strict=True))
    return [np.asarray(found[name]) if name else None for name in probe.output]


def _type(item: ir.Value | list[ir.Value]) -> onnx.TypeProto:
    if isinstance(item, ir.Value):
        return helper.make_tensor_type_proto(onnx_code(dtype(item)), dims(item))
    # An empty sequence no longer knows its dtype.
    code = onnx_code(dtype(item[0])) if item else onnx.TensorProto.FLOAT
    return helper.make_sequence_type_proto(helper.make_tensor_type_proto(code, None))


def _probe(node: ir.Node, inputs: Sequence[Item], attrs: Mapping[str, ir.Attr]) -> onnx.NodeProto:
    """A free-standing copy of the node."""
    probe = helper.make_node(
        node.op_type,
        ["" if item is None else f"input{i}" for i, item in enumerate(inputs)],
        [f"output{i}" if value.name else "" for i, value in enumerate(node.outputs)],
        domain=node.domain,
    )
    for name, attribute in attrs.items():
        probe.attribute.append(ir.serde.serialize_attribute(attribute))
        probe.attribute[-1].name = name
    return probe
