"""Replace the nodes that PopART accepts but computes badly with forms that it computes well.

`runtime/simulator/kernels.py` shows what each of those kernels would do.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F16, F32, I64
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.rewrite import rewrite
from ipu_bridge.dialect.values import attributes, constant, dims, dtype, operands, rank, scalar
from ipu_bridge.lowering.idioms import integers

_MOST_TERMS_IN_HALF = 16  # a running sum of this many terms stays within 0.4% of their magnitude
_LARGEST_SAFE_DIVISOR = 2**30
_SQUARE_HIDES_ONE = 2.0**13  # from here on, x * x + 1 equals x * x in float32
_SOFTPLUS_IS_LINEAR = {F16: 8.0, F32: 17.0}  # from here on, softplus(x) rounds to x


def accurate_forms(graph: ir.Graph, training: bool) -> None:
    rewrite(graph, functools.partial(_accurate_form, training=training))


def _accurate_form(g: Builder, node: ir.Node, training: bool) -> ir.Value | None:
    x, attrs = operands(node)[0], attributes(node)
    match node.op_type:
        case "ReduceMean" if dtype(x) == F16:
            return g.reshape(_mean(g, x, attrs["axes"]), dims(node.outputs[0]))
        case "AveragePool" if dtype(x) == F16 and _has_long_running_sum(node):
            return _in_float32(g, x, lambda g, wide: g.op("AveragePool", wide, **attrs))
        case "Softplus":
            return _differentiable_softplus(g, x) if training else _softplus(g, x)
        case "Elu" | "Selu" if attrs.get("alpha", 1) < 0:
            y = _elu(g, x, attrs["alpha"])
            return g.mul(y, attrs["gamma"]) if "gamma" in attrs else y
        case "Sinh":
            return _in_float32(g, x, _sinh)
        case "Cosh" if dtype(x) == F16:  # exp(x) overflows before the result does
            return _in_float32(g, x, lambda g, wide: g.op("Cosh", wide))
        case "Asinh":
            return _in_float32(g, x, _asinh)
        case "Acosh":
            return _in_float32(g, x, _acosh)
        case "Atanh":
            return _in_float32(g, x, _atanh)
        case "Mod" if not attrs.get("fmod") and not _is_safe_divisor(operands(node)[1]):
            return _floored_remainder(g, *operands(node))
        case "CumSum":
            # The kernel multiplies by an n x n triangle, whose zeros turn an infinity into NaN.
            return integers.running(g, "Add", x, int(scalar(node.inputs[1]) or 0), **attrs)
    return None


def _in_float32(
    g: Builder, x: ir.Value, function: Callable[[Builder, ir.Value], ir.Value]
) -> ir.Value:
    return g.cast(function(g, g.cast(x, F32)), dtype(x))


def _mean(g: Builder, x: ir.Value, axes: Sequence[int]) -> ir.Value:
    """ReduceMean stores its sum in half. GlobalAveragePool divides while the sum is in float32."""
    kept = [axis for axis in range(rank(x)) if axis not in axes]
    moved = g.transpose(x, [*kept, *axes])
    if len(kept) != 2:
        rows = dims(x)[kept[0]] if kept else 1
        moved = g.reshape(moved, [rows, -1, math.prod(dims(x)[axis] for axis in axes)])
    return g.op("GlobalAveragePool", moved)


def _has_long_running_sum(pool: ir.Node) -> bool:
    """A window that is the whole plane is summed in float32, and any other in the data's dtype."""
    attrs = attributes(pool)
    window = tuple(attrs["kernel_shape"])
    is_whole_plane = window == dims(operands(pool)[0])[2:] and not any(attrs["pads"])
    return math.prod(window) > _MOST_TERMS_IN_HALF and not is_whole_plane


def _softplus(g: Builder, x: ir.Value) -> ir.Value:
    """The kernel takes log(1 + e), which is 0 for a small e."""
    capped = g.op("Min", x, _SOFTPLUS_IS_LINEAR[dtype(x)])
    return g.op("Max", g.op("Log1p", g.op("Exp", capped)), x)


def _differentiable_softplus(g: Builder, x: ir.Value) -> ir.Value:
    """No large power divides the gradient. Abs is avoided, because its slope at zero is 0."""
    is_positive = g.op("Greater", x, 0)
    tail = g.op("Log1p", g.op("Exp", g.where(is_positive, g.op("Neg", x), x)))
    return g.add(g.where(is_positive, x, 0), tail)


def _elu(g: Builder, x: ir.Value, alpha: float) -> ir.Value:
    """The kernel picks the branch by the sign of alpha (exp(x) - 1), so it needs alpha >= 0."""
    is_positive = g.op("Greater", x, 0)
    return g.where(is_positive, x, g.mul(g.op("Expm1", g.where(is_positive, 0, x)), alpha))


def _sinh(g: Builder, x: ir.Value) -> ir.Value:
    return g.mul(g.sub(g.op("Expm1", x), g.op("Expm1", g.op("Neg", x))), 0.5)


def _asinh(g: Builder, x: ir.Value) -> ir.Value:
    def excess(a: ir.Value) -> ir.Value:
        square = g.mul(a, a)
        return g.add(a, g.div(square, g.add(g.op("Sqrt", g.add(square, 1)), 1)))

    # Sign and Abs would make the slope at zero 0.
    sign = g.where(g.op("Less", x, 0), g.const(-1, F32), 1)
    return g.mul(_log_of_sum_with_root(g, g.mul(x, sign), excess), sign)


def _acosh(g: Builder, x: ir.Value) -> ir.Value:
    def excess(a: ir.Value) -> ir.Value:
        above_one = g.sub(a, 1)
        return g.add(above_one, g.mul(g.op("Sqrt", above_one), g.op("Sqrt", g.add(a, 1))))

    return _log_of_sum_with_root(g, x, excess)


def _log_of_sum_with_root(
    g: Builder, a: ir.Value, excess: Callable[[ir.Value], ir.Value]
) -> ir.Value:
    """log(a + sqrt(a * a +- 1)), where `excess` gives that sum less 1 without cancelling.

    Each branch gets a harmless operand where it is not chosen, so that no gradient is NaN.
    """
    is_large = g.op("Greater", a, _SQUARE_HIDES_ONE)
    large = g.add(g.op("Log", g.where(is_large, a, 1)), math.log(2))
    return g.where(is_large, large, g.op("Log1p", excess(g.where(is_large, 2, a))))


def _atanh(g: Builder, x: ir.Value) -> ir.Value:
    return g.mul(g.sub(g.op("Log1p", x), g.op("Log1p", g.op("Neg", x))), 0.5)


def _is_safe_divisor(divisor: ir.Value) -> bool:
    known = constant(divisor)
    return known is not None and bool(np.abs(known.astype(I64)).max() <= _LARGEST_SAFE_DIVISOR)


def _floored_remainder(g: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
    """PopART always adds the divisor, which can overflow. It cannot if their signs differ."""
    rest = g.op("Mod", a, b, fmod=1)
    opposed = g.op("Less", g.mul(g.op("Sign", rest), g.op("Sign", b)), 0)
    return g.where(opposed, g.add(rest, b), rest)
