"""Resizing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F32, F64, I64
from ipu_bridge.dialect.values import constant, rank
from ipu_bridge.errors import Refusal
from ipu_bridge.frontends.paddle.emitter import Emitter
from ipu_bridge.frontends.paddle.registry import legacy, rule
from ipu_bridge.frontends.paddle.rules.channels import channels_first

_METHODS = ("nearest", "linear", "bilinear", "trilinear", "bicubic")
_OUTER_CUBIC_WEIGHT = -0.09375  # of a pixel 1.5 away


@rule(
    "interp_antialias",
    *(f"{prefix}{method}_interp" for prefix in ("", "legacy_") for method in _METHODS),
)
@channels_first
def interpolate(
    g: Emitter,
    x: ir.Value,
    out_size: ir.Value | None,
    size_list: Sequence[ir.Value] | None,
    scale_tensor: ir.Value | None,
    *,
    interp_method: str,
    align_corners: bool,
    align_mode: int = 1,
    scale: Sequence[float] | float = (),
    out_d: int = -1,
    out_h: int = -1,
    out_w: int = -1,
) -> ir.Value:
    count = rank(x) - 2
    before = g.cast(g.vector(g.sizes(x)[2:]), F32)
    factors = None
    if size_list or out_size:
        sizes = g.vector(size_list or out_size or ())
    elif scale_tensor or (np.size(scale) and np.min(scale) > 0):
        given = constant(scale_tensor) if scale_tensor else np.asarray(scale)
        if scale_tensor and given is None:
            factors = g.op("Expand", g.reshape(g.cast(scale_tensor, F32), [-1]), [count])
        else:
            factors = g.const(np.resize(np.asarray(given), count), F32)
        sizes = g.cast(g.op("Mul", before, factors), I64)
    else:
        sizes = g.vector([out_d, out_h, out_w][-count:])
    if g.operation.type.startswith("legacy_"):  # a factor only sets the size there
        factors = None

    if interp_method == "nearest":
        return _nearest(g, x, sizes, factors, align_corners)
    is_cubic = interp_method == "bicubic"
    if g.operation.type == "interp_antialias":
        if align_corners:
            raise Refusal("antialias with align_corners is not supported", "Turn one of them off.")
        filtered = {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}
        return _resized(g, x, x, sizes, factors, mode="cubic" if is_cubic else "linear", **filtered)
    centred = "pytorch_half_pixel" if is_cubic or align_mode == 0 else "asymmetric"
    modes = {"mode": "cubic" if is_cubic else "linear"}
    modes["coordinate_transformation_mode"] = "align_corners" if align_corners else centred
    y = _shifted_where_single(g, x, sizes, factors) if is_cubic and not align_corners else x
    return _resized(g, y, x, sizes, None if align_corners else factors, **modes)


def _resized(
    g: Emitter, y: ir.Value, like: ir.Value, sizes: ir.Value, factors: ir.Value | None, **modes: Any
) -> ir.Value:
    if factors is None:
        return g.op("Resize", y, None, None, g.vector([*g.sizes(like)[:2], sizes]), **modes)
    return g.op("Resize", y, None, g.op("Concat", g.const([1, 1], F32), factors, axis=0), **modes)


def _shifted_where_single(
    g: Emitter, x: ir.Value, sizes: ir.Value, factors: ir.Value | None
) -> ir.Value:
    """For a result one pixel long, Paddle's cubic samples at -0.5 and ONNX's at 0."""
    y, least = x, g.known(sizes) or (factors and g.known(factors))
    for axis in range(2, rank(x)):
        if not least or least[axis - 2] < 2:
            second = g.op("Min", g.op("Sub", g.size(x, axis), 1), 1)
            step = g.op(
                "Sub", g.op("Gather", y, second, axis=axis), g.op("Gather", y, [0], axis=axis)
            )
            shifted = g.op("Add", y, g.op("Mul", step, _OUTER_CUBIC_WEIGHT))
            y = g.op("Where", g.op("Equal", g.op("Gather", sizes, [axis - 2]), 1), shifted, y)
    return y


def _nearest(
    g: Emitter, x: ir.Value, sizes: ir.Value, factors: ir.Value | None, align_corners: bool
) -> ir.Value:
    """Paddle multiplies by the inverse of the factor where ONNX divides: ties fall differently."""
    before, after = g.known(g.sizes(x)[2:]), g.known(sizes)
    known = np.divide(after, before) if before and after else constant(factors)
    if known is not None and not align_corners:
        inverses = (1 / known).astype(F32).astype(F64)
        if (known % 1 == 0).all() and (inverses * known >= 1).all():
            modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            return g.op("Resize", x, None, np.array([1, 1, *known], F32), **modes)
    y = x
    for index, length in enumerate(g.sizes(x)[2:]):
        size = g.op("Gather", sizes, [index])
        old, new = g.cast(length, F32), g.cast(size, F32)
        if align_corners:
            ratio = g.op("Div", g.op("Sub", old, 1), g.op("Max", g.op("Sub", new, 1), 1))
        elif factors is None:
            ratio = g.op("Div", old, new)
        else:
            ratio = g.op("Reciprocal", g.op("Gather", factors, [index]))
        places = g.op("Add", g.op("Mul", g.cast(g.range(size), F32), ratio), align_corners / 2)
        nearest = g.op("Min", g.cast(places, I64), g.op("Sub", length, 1))
        y = g.op("Gather", y, nearest, axis=index + 2)
    return y


for _method in _METHODS:
    for _old, _new in ((f"{_method}_interp_v2", ""), (f"{_method}_interp", "legacy_")):
        _to = f"{_new}{_method}_interp"
        legacy(_old, "X OutSize SizeTensor* Scale", to=_to, data_layout="data_format")
