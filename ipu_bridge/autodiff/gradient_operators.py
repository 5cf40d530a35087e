"""Gradient operators that have no efficient form in the dialect, with their meaning."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from ipu_bridge.base.dtypes import F32, I64, Dims
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.standard import StandardGraph
from ipu_bridge.dialect.values import new_value

DOMAIN = "ipu_bridge.autodiff"


def emit(
    g: Builder, op_type: str, inputs: Sequence[ir.Value], shape: Dims, **attrs: Sequence[int]
) -> ir.Value:
    lists = [ir.AttrInt64s(name, value) for name, value in attrs.items()]
    node = ir.Node(DOMAIN, op_type, inputs, lists, outputs=[new_value(F32, shape)])
    marks.ORIGINS.set(node, g.origins)
    g.graph.append(node)
    return node.outputs[0]


def _zeros(out: StandardGraph, shape: Sequence[int]) -> str:
    return out.op("ConstantOfShape", out.ints(shape))


def _max_pool(out: StandardGraph, shape: Dims, x: str, dy: str, **window: Sequence[int]) -> str:
    """Each window's gradient goes to its first largest element."""
    _, positions = out.multi("MaxPool", 2, x, **window)
    flat = (out.reshape(name, [-1]) for name in (positions, dy))
    summed = out.op("ScatterElements", _zeros(out, [math.prod(shape)]), *flat, reduction="add")
    return out.reshape(summed, shape)


def _sum_rows(out: StandardGraph, shape: Dims, indices: str, rows: str) -> str:
    # ONNX Runtime's ScatterND adds rows from several threads, which loses repeated ones.
    column = out.cast(out.reshape(indices, [-1, 1]), I64)
    everywhere = out.op("Expand", column, out.ints([1, shape[1]]))
    return out.op("ScatterElements", _zeros(out, shape), everywhere, rows, reduction="add")


MEANINGS: dict[str, Callable[..., str]] = {"MaxPoolGradient": _max_pool, "SumRows": _sum_rows}
