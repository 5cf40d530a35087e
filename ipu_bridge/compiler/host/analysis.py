"""Learn which nodes of a source the device can run, and the types of the values between them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import onnx_ir as ir
from onnx import numpy_helper

from ipu_bridge.base.dtypes import BF16, HOST_DTYPES, Array, Dims, DType
from ipu_bridge.compiler.host.graphs import has_user_rule, inferred_types, outer_reads
from ipu_bridge.dialect.traversal import needed_nodes
from ipu_bridge.dialect.values import constant, dims, dtype
from ipu_bridge.lowering.specialize import chosen_outputs
from ipu_bridge.lowering.survey import Survey

_MAX_SURVEYS = 8  # one more is needed each time that the model could return to the device
_LARGEST_SHAPE = (
    8  # an integer tensor up to this size is a count or a shape, and not worth a survey
)


@dataclass(frozen=True)
class Analysis:
    """A private copy of a source, in which every value has the type that it will really have.

    What folds to a constant holds that constant, and its node is left out of `nodes`.
    """

    model: ir.Model
    survey: Survey
    nodes: Sequence[ir.Node]  # those that the outputs need, in order
    outputs: Sequence[ir.Value]

    def can_cross(self, value: ir.Value) -> bool:
        """Whether the value can go to or from the device."""
        item = self.survey.item(value)
        return isinstance(item, ir.Value) and dtype(item) in HOST_DTYPES

    def size(self, value: ir.Value) -> int:
        """The bytes of a value that can cross."""
        item = cast(ir.Value, self.survey.item(value))
        return math.prod(dims(item)) * min(dtype(item).itemsize, 4)


def analyse(
    source: ir.Model,
    shapes: Mapping[str, Dims],
    constants: Mapping[str, Array],
    output_names: Sequence[str],
) -> Analysis | None:
    """None if the model is at fault. It is refused if ONNX Runtime cannot run what is left."""
    try:
        model = source.clone()
    except RuntimeError:  # a node reads a value that nothing produces
        return None
    outputs = chosen_outputs(model.graph, output_names)
    for node in model.graph:
        for value in node.outputs:
            value.shape = None  # exporters often declare the sizes that they happened to trace
    for value in model.graph.inputs:
        if value.name and value.name in constants and value.dtype == ir.DataType.STRING:
            strings = numpy_helper.from_array(constants[value.name], value.name)
            value.const_value = ir.serde.deserialize_tensor(strings)
    assumed: dict[ir.Value, tuple[DType, Dims]] = {}
    for _ in range(_MAX_SURVEYS):
        survey = Survey(model, dict(assumed))
        survey.walk(shapes, constants, outputs)
        if survey.is_invalid:
            return None
        _record_types(model.graph, survey, shapes)
        nodes = _needed(model.graph, outputs)
        for node in nodes:
            if node in survey.refused:
                _without_template(node, survey)
        unlowered = _before_user_rules(model, [node for node in nodes if node in survey.unlowered])
        known = len(assumed)
        for value, kind in (inferred_types(model, unlowered) if unlowered else {}).items():
            if survey.item(value) is not None:
                continue
            value.type = kind.type
            value.shape = None if kind.shape is None else ir.Shape(kind.shape)
            if kind.dtype is None or kind.shape is None or None in kind.shape:
                continue
            shape = cast(Dims, kind.shape)
            is_data = kind.dtype.kind == "f" or math.prod(shape) > _LARGEST_SHAPE
            if kind.dtype in HOST_DTYPES and is_data and value.uses():
                assumed[value] = (kind.dtype, shape)
        if len(assumed) == known:
            break
    return Analysis(model, survey, _needed(model.graph, outputs), outputs)


def _before_user_rules(model: ir.Model, nodes: Sequence[ir.Node]) -> dict[ir.Node, None]:
    """ONNX Runtime cannot type a user's operator, which the next survey may lower after all."""
    waiting: set[ir.Node] = set()
    for node in nodes:
        if has_user_rule(model, node) or any(v.producer() in waiting for v in outer_reads(node)):
            waiting.add(node)
    return dict.fromkeys(node for node in nodes if node not in waiting)


def _record_types(graph: ir.Graph, survey: Survey, shapes: Mapping[str, Dims]) -> None:
    for value in graph.inputs:
        if value.name and value.name in shapes and isinstance(value.type, ir.TensorType):
            value.shape = ir.Shape(shapes[value.name])
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        item = survey.item(value)
        if isinstance(item, list) and item:
            value.type = ir.SequenceType(cast(ir.TypeProtocol, item[0].type))
        elif isinstance(item, list):
            value.type = _empty_sequence_type(value)
        elif isinstance(item, ir.Value):
            element = BF16 if value.dtype == ir.DataType.BFLOAT16 else dtype(item)
            value.type = ir.TensorType(ir.DataType.from_numpy(element))
            value.shape = ir.Shape(dims(item))
            if (data := constant(item)) is not None:
                value.const_value = ir.Tensor(data.astype(element, copy=False), name=value.name)


def _empty_sequence_type(value: ir.Value) -> ir.TypeProtocol | None:
    """It has no element to tell by, so the type comes from the node that made it."""
    node = value.producer()
    if node is None or value.type is not None:
        return value.type
    if node.op_type == "SequenceEmpty":
        element = ir.DataType(node.attributes.get_int("dtype", ir.DataType.FLOAT))
        return ir.SequenceType(ir.TensorType(element))
    operands = (operand.type for operand in outer_reads(node))
    return next((kind for kind in operands if isinstance(kind, ir.SequenceType)), None)


def _needed(graph: ir.Graph, outputs: Sequence[ir.Value]) -> list[ir.Node]:
    folded = {value for node in graph for value in node.outputs if value.const_value is not None}
    return needed_nodes(graph, outputs, folded)


def _without_template(node: ir.Node, survey: Survey) -> None:
    """Random numbers that are only shaped like a tensor need not wait for it."""
    if node.op_type in ("RandomNormalLike", "RandomUniformLike") and not node.domain:
        template = node.inputs[0] and survey.item(node.inputs[0])
        if isinstance(template, ir.Value):
            node.op_type = node.op_type.removesuffix("Like")
            node.attributes.add(ir.AttrInt64s("shape", dims(template)))
            node.attributes.setdefault("dtype", ir.AttrInt64("dtype", int(template.dtype or 0)))
            node.resize_inputs(0)
