"""The `ai.graphcore` operators of the dialect, so that an exported graph compiles again."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ipu_bridge.base.dtypes import I32
from ipu_bridge.dialect.builder import wrap_axis
from ipu_bridge.dialect.operators import GRAPHCORE
from ipu_bridge.dialect.values import dims, dtype, rank
from ipu_bridge.errors import Refusal
from ipu_bridge.lowering.registry import Context, rule


@rule("Gelu", "GeluErf", "Swish", "Log1p", "Expm1", "NearbyInt", "BitwiseNot", domain=GRAPHCORE)
def unary(g: Context, x: ir.Value) -> ir.Value:
    return g.op(g.node.op_type, x)


@rule("Detach", domain=GRAPHCORE)
def detach(g: Context, x: ir.Value) -> ir.Value:
    return g.op("Detach", x) if g.training and dtype(x).kind == "f" else x


@rule("BitwiseAnd", "BitwiseOr", "BitwiseXor", domain=GRAPHCORE)
def binary(g: Context, a: ir.Value, b: ir.Value) -> ir.Value:
    return g.op(g.node.op_type, a, b)


@rule("Reverse", domain=GRAPHCORE)
def reverse(g: Context, x: ir.Value, *, dimensions: Sequence[int]) -> ir.Value:
    axes = [wrap_axis(axis, rank(x)) for axis in dimensions]
    if len(set(axes)) < len(axes):
        raise Refusal(f"its dimensions {list(dimensions)} name an axis twice")
    return g.slice(x, dict.fromkeys(axes, slice(None, None, -1)))


@rule("Subsample", domain=GRAPHCORE)
def subsample(g: Context, x: ir.Value, *, strides: Sequence[int]) -> ir.Value:
    if len(strides) != rank(x) or any(stride < 1 for stride in strides):
        raise Refusal(f"its strides {list(strides)} are not a positive step per axis of {dims(x)}")
    return g.slice(x, {axis: slice(None, None, stride) for axis, stride in enumerate(strides)})


@rule("Sort", domain=GRAPHCORE)
def sort(
    g: Context, x: ir.Value, *, axis: int = -1, descending: int = 0, stable: int = 0
) -> tuple[ir.Value, ir.Value]:
    """Without `stable` any order of equal elements will do, so the sort is always stable."""
    axis = wrap_axis(axis, rank(x))
    values, positions = g.multi("Sort", x, axis=axis, descending=descending, stable=1)
    return values, g.cast(positions, I32)


@rule("GroupNormalization", domain=GRAPHCORE)
def group_normalization(
    g: Context,
    x: ir.Value,
    scale: ir.Value,
    bias: ir.Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
) -> ir.Value:
    """Gives only the first result. The two statistics are for PopART's own gradient."""
    return g.op("GroupNormalization", x, scale, bias, num_groups=num_groups, epsilon=epsilon)


@rule("ScatterReduce", domain=GRAPHCORE)
def scatter_reduce(
    g: Context,
    updates: ir.Value,
    indices: ir.Value,
    x: ir.Value | None = None,
    *,
    axis_size: int,
    axis: int = -1,
    reduction: str = "sum",
) -> ir.Value:
    if x is None:
        raise Refusal("it has no initial values", "Give them as its third input.")
    if reduction not in ("sum", "mul", "max", "min", "none"):
        raise Refusal(f"its reduction {reduction!r} is not supported")
    if dtype(indices).kind not in "iu":
        raise Refusal(f"its indices are {dtype(indices)}, not integers")
    axis = wrap_axis(axis, rank(x))
    if reduction == "none":
        if rank(indices) == 1:  # one index for each slice along the axis
            indices = g.unsqueeze(indices, range(1, rank(updates) - axis))
        return g.op("ScatterElements", x, g.expand(indices, dims(updates)), updates, axis=axis)
    return g.op(
        "ScatterReduce", updates, indices, x, axis=axis, axis_size=axis_size, reduction=reduction
    )
