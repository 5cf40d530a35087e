"""The meaning of every dialect operator, `ai.graphcore` included, in standard ONNX.

ONNX Runtime does the arithmetic for the simulator and for constant folding. It is given opset 20,
which has fast kernels for what `ai.graphcore` provides.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ipu_bridge.base.dtypes import F32, Dims
from ipu_bridge.dialect.standard import StandardGraph


def write_standard(
    out: StandardGraph,
    op_type: str,
    inputs: Sequence[str],
    attrs: Mapping[str, Any],
    shapes: Sequence[Dims],
) -> list[str]:
    """Write a dialect node whose floats are float32 and whose results have these shapes."""
    if meaning := _MEANINGS.get(op_type):
        result = meaning(out, shapes[0], *inputs, **attrs)
        return result if isinstance(result, list) else [result]
    attrs = dict(attrs)
    moved = [out.ints(attrs.pop(name)) for name in ("axes", "split") if name in attrs]
    return out.multi(op_type, len(shapes), *inputs, *moved, **attrs)


def _group_norm(
    out: StandardGraph,
    shape: Dims,
    x: str,
    scale: str,
    bias: str,
    *,
    num_groups: int,
    epsilon: float,
) -> str:
    """Only Y: the dialect leaves the two statistics to PopART's own gradient."""
    if len(shape) == 2 and num_groups == 1:
        return out.op("LayerNormalization", x, scale, bias, epsilon=epsilon)
    size = int(np.prod(shape[1:])) // num_groups
    ones = out.constant(np.ones(size, F32))
    normal = out.op("LayerNormalization", out.reshape(x, [-1, size]), ones, epsilon=epsilon)
    per_channel = [-1] + [1] * (len(shape) - 2)
    scaled = out.op("Mul", out.reshape(normal, shape), out.reshape(scale, per_channel))
    return out.op("Add", scaled, out.reshape(bias, per_channel))


def _tanh_gelu(out: StandardGraph, _: Dims, x: str) -> str:
    """As x / (1 + exp(-2u)): ONNX Runtime's 1 + tanh(u) loses the negative tail."""
    gain = -2 * np.sqrt(2 / np.pi)
    cubic, linear, one = (out.constant(c, F32) for c in (0.044715 * gain, gain, 1))
    slope = out.op("Add", out.op("Mul", out.op("Mul", x, x), cubic), linear)
    return out.op("Div", x, out.op("Add", out.op("Exp", out.op("Mul", x, slope)), one))


def _stepped(out: StandardGraph, x: str, steps: Mapping[int, int]) -> str:
    far = np.iinfo(np.int64).max - 1
    starts = [0 if step > 0 else -1 for step in steps.values()]
    ends = [far if step > 0 else -far for step in steps.values()]
    return out.op("Slice", x, *map(out.ints, (starts, ends, [*steps], [*steps.values()])))


def _scatter_reduce(
    out: StandardGraph, _: Dims, updates: str, indices: str, x: str, **attrs: Any
) -> str:
    reduction = attrs["reduction"].replace("sum", "add")
    return out.op("ScatterElements", x, indices, updates, axis=attrs["axis"], reduction=reduction)


_MEANINGS: dict[str, Callable[..., str | list[str]]] = {
    "Gelu": _tanh_gelu,
    "GeluErf": lambda out, _, x: out.op("Gelu", x),
    "Swish": lambda out, _, x: out.op("Mul", x, out.op("Sigmoid", x)),
    "NearbyInt": lambda out, _, x: out.op("Round", x),
    "GroupNormalization": _group_norm,
    "Reverse": lambda out, _, x, dimensions: _stepped(out, x, dict.fromkeys(dimensions, -1)),
    "Subsample": lambda out, _, x, strides: _stepped(out, x, dict(enumerate(strides))),
    "ScatterReduce": _scatter_reduce,
}
