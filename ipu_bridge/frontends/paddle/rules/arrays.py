"""Tensor arrays, in which loops such as `paddle.nn.RNN` collect their steps, as ONNX sequences."""

from __future__ import annotations

import onnx_ir as ir

from ipu_bridge.base.dtypes import I64
from ipu_bridge.dialect.values import onnx_code
from ipu_bridge.frontends.paddle.emitter import Emitter, paddle_dtype
from ipu_bridge.frontends.paddle.registry import legacy, rule
from ipu_bridge.frontends.paddle.rules.control_flow import subgraph


def _length(g: Emitter, array: ir.Value) -> ir.Value:
    length = g.op("SequenceLength", array)
    length.dtype = ir.DataType.INT64
    return length


def _typed(like: ir.Value, array: ir.Value) -> ir.Value:
    array.type = like.type
    return array


@rule("create_array")
def create_array(g: Emitter, *, dtype: str) -> ir.Value:
    code = onnx_code(paddle_dtype(dtype))
    array = g.op("SequenceEmpty", dtype=code)
    array.type = ir.SequenceType(ir.TensorType(ir.DataType(code)))
    return array


@rule("array_write")
def array_write(g: Emitter, array: ir.Value, x: ir.Value, index: ir.Value) -> ir.Value:
    """It replaces an element, or adds one at the end."""
    position = g.scalar(index, I64)
    others = g.op(
        "If",
        g.op("Less", position, _length(g, array)),
        then_branch=subgraph(g, lambda: [_typed(array, g.op("SequenceErase", array, position))]),
        else_branch=subgraph(g, lambda: [array]),
    )
    return _typed(array, g.op("SequenceInsert", others, x, position))


@rule("array_read", "slice_array_dense")
def array_read(g: Emitter, array: ir.Value, index: ir.Value) -> ir.Value:
    return g.op("SequenceAt", array, g.scalar(index, I64))


@rule("array_length")
def array_length(g: Emitter, array: ir.Value) -> ir.Value:
    return g.with_declared_rank(_length(g, array))


@rule("array_to_tensor")
def array_to_tensor(g: Emitter, array: ir.Value, *, axis: int, use_stack: bool = False) -> ir.Value:
    return g.op("ConcatFromSequence", array, axis=axis, new_axis=int(use_stack))


legacy("write_to_array", "Array X I", to="array_write")  # the reader fills Array
legacy("read_from_array", "X I", to="array_read")
legacy("lod_array_length", to="array_length")
legacy("tensor_array_to_tensor", "X", "Out OutIndex", to="array_to_tensor")
