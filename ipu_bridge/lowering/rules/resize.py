"""Resize and Upsample: PopART's kernel where it agrees with ONNX, otherwise one axis at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F32, F64, I32, Array
from ipu_bridge.dialect.builder import wrap_axis
from ipu_bridge.dialect.values import dims, dtype, rank
from ipu_bridge.errors import Refusal
from ipu_bridge.lowering.registry import Context, rule

_CROP = "tf_crop_and_resize"
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Axis:
    index: int
    size: int
    resized: int
    scale: np.float32
    roi: tuple[float, float] = (0.0, 1.0)

    def coordinates(self, transformation: str) -> Array:
        """Where each result lies in the input. float32 decides the ties of `nearest`."""
        at = np.arange(self.resized, dtype=F32)
        last, steps = self.size - 1, max(self.resized - 1, 1)
        centres = (at + 0.5) / self.scale
        match transformation:
            case "asymmetric":
                return at / self.scale
            case "half_pixel":
                return centres - 0.5
            case "pytorch_half_pixel":
                return centres - 0.5 if self.resized > 1 else at
            case "half_pixel_symmetric":
                offset = self.size / 2 * (1 - self.resized / (self.scale * self.size))
                return offset + centres - 0.5
            case "tf_half_pixel_for_nn":
                return centres
            case "align_corners":
                return at * last / steps
            case "tf_crop_and_resize":
                start, end = np.array(self.roi, F32)
                if self.resized == 1:
                    return at + (start + end) / 2 * last
                return start * last + at * (end - start) * last / steps
        raise Refusal(f"ONNX has no coordinate_transformation_mode {transformation!r}")


@rule("Upsample")
@rule("Resize", since=10)
def upsample(
    g: Context,
    x: ir.Value,
    factors: ir.Value | None = None,
    *,
    mode: str = "nearest",
    scales: Sequence[float] = (),
) -> ir.Value:
    """Before opset 11, `nearest` rounds down when it enlarges and up when it shrinks."""
    given = scales if factors is None else g.array(factors, "scales").tolist()
    axes = _changed(g, _scaled_axes(x, range(rank(x)), given))
    if mode == "nearest":
        rounded = [
            (np.ceil if a.scale < 1 else np.floor)(a.coordinates("asymmetric")) for a in axes
        ]
        return _pick(g, x, axes, rounded)
    return _interpolate(g, x, axes, "asymmetric", _Filter("linear" if mode == "bilinear" else mode))


@rule("Resize", since=11)
def resize(
    g: Context,
    x: ir.Value,
    roi: ir.Value | None = None,
    scales: ir.Value | None = None,
    sizes: ir.Value | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> ir.Value:
    transformation = coordinate_transformation_mode
    indices = [wrap_axis(axis, rank(x)) for axis in axes or range(rank(x))]
    if sizes is not None and 0 not in dims(sizes):
        plan = _sized_axes(x, indices, g.ints(sizes, "sizes"), keep_aspect_ratio_policy)
    elif scales is not None:
        plan = _scaled_axes(x, indices, g.array(scales, "scales").tolist())
    else:
        raise Refusal("it has neither scales nor sizes")
    if transformation == _CROP and roi is not None and 0 not in dims(roi):
        bounds = g.array(roi, "roi").reshape(2, len(plan)).T.tolist()
        plan = [replace(a, roi=tuple(pair)) for a, pair in zip(plan, bounds, strict=True)]
    plan = _changed(g, plan)

    if mode != "nearest":
        kernel = _Filter(mode, cubic_coeff_a, bool(antialias), bool(exclude_outside))
        y = _interpolate(g, x, plan, transformation, kernel)
    elif nearest_mode in _ROUNDINGS:
        places = [a.coordinates(transformation).astype(F64) for a in plan]
        y = _pick(g, x, plan, list(map(_ROUNDINGS[nearest_mode], places)))
    else:
        raise Refusal(f"ONNX has no nearest_mode {nearest_mode!r}")

    for a in plan if transformation == _CROP else ():
        at = a.coordinates(_CROP)
        if (outside := (at < 0) | (at > a.size - 1)).any():
            y = g.where(_along(outside, a, x), extrapolation_value, y)
    return y


def _scaled_axes(x: ir.Value, indices: Sequence[int], scales: Sequence[float]) -> list[_Axis]:
    if len(scales) != len(indices) or not all(0 < scale < math.inf for scale in scales):
        raise Refusal(f"its scales {list(scales)} do not fit the shape {dims(x)}")
    pairs = zip(indices, np.array(scales, F32), strict=True)
    return [_Axis(i, dims(x)[i], int(scale * dims(x)[i]), scale) for i, scale in pairs]


def _sized_axes(x: ir.Value, indices: Sequence[int], sizes: list[int], policy: str) -> list[_Axis]:
    if len(sizes) != len(indices) or min(sizes) < 0:
        raise Refusal(f"its sizes {sizes} do not fit the shape {dims(x)}")
    axes = [
        _Axis(i, dims(x)[i], size, np.float32(size / dims(x)[i] if size else 1))
        for i, size in zip(indices, sizes, strict=True)
    ]
    if policy == "stretch":
        return axes
    if policy not in ("not_larger", "not_smaller"):
        raise Refusal(f"ONNX has no keep_aspect_ratio_policy {policy!r}")
    scale = (min if policy == "not_larger" else max)(a.scale for a in axes)
    return [replace(a, resized=int(scale * a.size + 0.5), scale=scale) for a in axes]


def _changed(g: Context, axes: Sequence[_Axis]) -> list[_Axis]:
    """The axes whose size changes, with those that shrink most first.

    If no size changes, the result is a copy.
    """
    g.reserve([sum(a.resized for a in axes)], F64)
    if all(a.resized == a.size and a.roi == (0, 1) for a in axes):
        return []
    changed = [a for a in axes if a.resized != a.size or a.scale != 1 or a.roi != (0, 1)]
    return sorted(changed, key=lambda a: (float(a.scale), -a.index))


def _along(table: Array, axis: _Axis, x: ir.Value) -> Array:
    return table.reshape(*table.shape, *[1] * (rank(x) - 1 - axis.index))


def _pick(g: Context, x: ir.Value, axes: Sequence[_Axis], places: Sequence[Array]) -> ir.Value:
    """Resize to the nearest neighbours.

    PopART's Resize is used only for plain repetition, the one case in which its gradient is right.
    """
    repeats = [1] * rank(x)
    for a, place in zip(axes, places, strict=True):
        sources = np.clip(place, 0, a.size - 1).astype(I32)
        times, steps = a.resized // a.size, np.unique(np.diff(sources)).tolist()
        repeated = np.array_equal(sources, np.arange(a.size).repeat(times))
        if repeated and times and dtype(x).kind == "f":
            repeats[a.index] = times
        elif len(steps) == 1 and steps[0] > 0:
            x = g.slice(x, {a.index: slice(int(sources[0]), int(sources[-1]) + 1, steps[0])})
        else:
            x = g.gather(x, sources, a.index)
    if max(repeats) == 1:
        return x
    # Only in this mode does PopART repeat with one view, and not with a slice for each position.
    return g.op(
        "Resize", x, [], repeats, mode="nearest", coordinate_transformation_mode="half_pixel"
    )


@dataclass(frozen=True)
class _Filter:
    mode: str
    cubic_a: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False

    def taps(self, g: Context, axis: _Axis, transformation: str) -> tuple[Array, Array]:
        """The positions that each result reads and their weights, as [taps, results]."""
        squeeze = min(float(axis.scale), 1) if self.antialias else 1
        reach = math.ceil((1 if self.mode == "linear" else 2) / squeeze)
        g.reserve([2 * reach, axis.resized], F64)
        at = axis.coordinates(transformation).astype(F64)
        positions = np.floor(at) + np.arange(1 - reach, reach + 1)[:, None]
        d, a = np.abs(positions - at) * squeeze, self.cubic_a
        if self.mode == "linear":
            weights = np.maximum(1 - d, 0)
        else:
            near, far = ((a + 2) * d - a - 3) * d * d + 1, a * (d - 1) * (d - 2) ** 2
            weights = np.select([d <= 1, d < 2], [near, far])
        if self.exclude_outside:
            weights *= (positions >= 0) & (positions < axis.size)
        total = weights.sum(axis=0)
        return np.clip(positions, 0, axis.size - 1).astype(I32), weights / (total + (total == 0))


def _interpolate(
    g: Context, x: ir.Value, axes: Sequence[_Axis], transformation: str, kernel: _Filter
) -> ir.Value:
    if kernel.mode not in ("linear", "cubic"):
        raise Refusal(f"ONNX has no mode {kernel.mode!r}")
    if not axes:
        return x
    if dtype(x).kind in "iu":
        limits = np.iinfo(dtype(x))
        with g.full_precision():
            y = g.op("NearbyInt", _interpolate(g, g.cast(x, F32), axes, transformation, kernel))
            return g.cast(g.op("Clip", y, limits.min, limits.max), dtype(x))
    if kernel.mode == "linear" and not (kernel.antialias and any(a.scale < 1 for a in axes)):
        native = _native_linear(g, x, axes, transformation)
        if native is not None:
            return native
    for a in axes:
        positions, weights = kernel.taps(g, a, transformation)
        weights = _along(weights.astype(dtype(x)), a, x)
        if len(positions) > 4:
            x = g.reduce("ReduceSum", g.mul(g.gather(x, positions, a.index), weights), [a.index])
        else:
            taps = zip(positions, weights, strict=True)
            x = functools.reduce(g.add, [g.mul(g.gather(x, p, a.index), w) for p, w in taps])
    return x


def _native_linear(
    g: Context, x: ir.Value, axes: Sequence[_Axis], transformation: str
) -> ir.Value | None:
    if transformation == "pytorch_half_pixel" and all(a.resized > 1 for a in axes):
        transformation = "half_pixel"
    if transformation not in ("asymmetric", "half_pixel", "align_corners"):
        return None
    if rank(x) != 4 or any(a.index < 2 or a.resized in (0, a.size) for a in axes):
        return None
    scales = np.ones(4, F32)
    for a in axes:
        # PopART aligns corners to the unrounded product of size and scale, so it must be whole.
        aligned = transformation == "align_corners"
        scale = np.float32(a.resized / a.size) if aligned else a.scale
        if float(scale) * a.size < a.resized:  # in float32 or float64, the size must come out
            scale = np.nextafter(scale, np.float32(np.inf))
        if int(scale * a.size) != a.resized or (aligned and a.resized == 1 != scale * a.size):
            return None
        scales[a.index] = scale
    if g.training:  # PopART has no gradient for it
        return None
    modes = {"mode": "linear", "coordinate_transformation_mode": transformation}
    return g.op("Resize", x, [], scales, **modes)
