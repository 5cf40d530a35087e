"""Evaluate one dialect node on constants, at any dtype.

NumPy does what shape arithmetic and weight layout need, with views where it can. ONNX Runtime
does the rest, at a few milliseconds a node.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F32, I64, Array, Dims, DType
from ipu_bridge.dialect.broadcasts import unrepeated
from ipu_bridge.dialect.meanings import write_standard
from ipu_bridge.dialect.operators import ELEMENTWISE
from ipu_bridge.dialect.standard import StandardGraph
from ipu_bridge.errors import Refusal


def evaluate(
    op_type: str,
    inputs: Sequence[Array | None],
    attrs: Mapping[str, Any],
    results: Sequence[tuple[DType, Dims]],
) -> list[Array]:
    if op_type in ELEMENTWISE:
        cores = [None if data is None else unrepeated(data) for data in inputs]
        ((element, shape),) = results
        smaller = np.broadcast_shapes(*(core.shape for core in cores if core is not None))
        if smaller != shape:
            (core,) = _compute(op_type, cores, attrs, [(element, smaller)])
            return [np.broadcast_to(core, shape)]
    return _compute(op_type, inputs, attrs, results)


def _compute(
    op_type: str,
    inputs: Sequence[Array | None],
    attrs: Mapping[str, Any],
    results: Sequence[tuple[DType, Dims]],
) -> list[Array]:
    with np.errstate(all="ignore"):
        if function := _NUMPY.get(op_type):
            found = function(*inputs, **attrs)
            outputs = found if isinstance(found, list) else [found]
        else:
            outputs = _with_onnx_runtime(op_type, inputs, attrs, results)
        return [np.asarray(o, element) for o, (element, _) in zip(outputs, results, strict=False)]


def _with_onnx_runtime(
    op_type: str,
    inputs: Sequence[Array | None],
    attrs: Mapping[str, Any],
    results: Sequence[tuple[DType, Dims]],
) -> list[Array]:
    def with_kernels(element: DType) -> DType:
        return F32 if element.kind == "f" else I64

    graph = StandardGraph()
    names = ["" if a is None else graph.constant(a, with_kernels(a.dtype)) for a in inputs]
    outputs = write_standard(graph, op_type, names, attrs, [shape for _, shape in results])
    for name, (element, shape) in zip(outputs, results, strict=False):
        graph.output(name, with_kernels(element), shape)
    return graph.session(threads=1, optimize=False).run(None, {})


def _need_integer_divisor(b: Array) -> None:
    if b.dtype.kind != "f" and not b.all():
        raise Refusal("it divides an integer by zero")


def _divide(a: Array, b: Array) -> Array:
    _need_integer_divisor(b)
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _modulo(a: Array, b: Array, fmod: int = 0) -> Array:
    _need_integer_divisor(b)
    return np.fmod(a, b) if fmod else np.mod(a, b)


def _slice(x: Array, starts: Array, ends: Array, axes: Array) -> Array:
    ranges = dict(zip(axes.tolist(), map(slice, starts, ends), strict=True))
    return x[tuple(ranges.get(axis, slice(None)) for axis in range(x.ndim))]


def _pad(x: Array, pads: Array, value: Array | None = None, mode: Any = "constant") -> Array:
    fill: Any = {"constant_values": value} if mode == "constant" and value is not None else {}
    return np.pad(x, pads.reshape(2, -1).T, mode, **fill)


def _clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    return np.clip(x, low, high)


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, axes, keepdims: function(x, tuple(axes), keepdims=bool(keepdims))


_NUMPY: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseNot": np.invert,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Cast": lambda x, to: x.astype(ir.DataType(to).numpy()),
    "Ceil": np.ceil,
    "Clip": _clip,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Cos": np.cos,
    "Div": _divide,
    "Equal": np.equal,
    "Exp": np.exp,
    "Expand": lambda x, shape: np.broadcast_to(x, shape.tolist()),
    "Floor": np.floor,
    "Gather": np.take,
    "Greater": np.greater,
    "Identity": lambda x: x,
    "IsInf": np.isinf,
    "IsNaN": np.isnan,
    "Less": np.less,
    "Log": np.log,
    "MatMul": np.matmul,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mod": _modulo,
    "Mul": np.multiply,
    "NearbyInt": np.rint,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pad": _pad,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
    "ReduceMax": _reduction(np.max),
    "ReduceMean": _reduction(np.mean),
    "ReduceMin": _reduction(np.min),
    "ReduceProd": _reduction(np.prod),
    "ReduceSum": _reduction(np.sum),
    "Relu": lambda x: np.maximum(x, 0),
    "Reshape": lambda x, shape: x.reshape(shape.tolist()),
    "Reverse": lambda x, dimensions: np.flip(x, tuple(dimensions)),
    "Sign": np.sign,
    "Sin": np.sin,
    "Slice": _slice,
    "Split": lambda x, axis, split: np.split(x, np.cumsum(split[:-1], dtype=int), axis),
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Subsample": lambda x, strides: x[tuple(slice(None, None, step) for step in strides)],
    "Tile": lambda x, repeats: np.tile(x, repeats.tolist()),
    "Transpose": lambda x, perm: x.transpose(perm),
    "Where": np.where,
}
