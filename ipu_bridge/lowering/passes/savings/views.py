"""Replace a lookup that only takes a range by a view, and cancel transposes around reshapes."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.rewrite import rewrite
from ipu_bridge.dialect.values import attributes, constant, dims, operands, rank
from ipu_bridge.lowering.passes.fusion.matching import made_by


def simplify_views(graph: ir.Graph) -> None:
    rewrite(graph, _simplified)


def _simplified(g: Builder, node: ir.Node) -> ir.Value | None:
    if node.op_type == "Gather":
        return _as_slice(g, node)
    return _swap_of_last_axes(g, node) if node.op_type == "Reshape" else None


def _as_slice(g: Builder, node: ir.Node) -> ir.Value | None:
    (x, indices), axis = operands(node), attributes(node)["axis"]
    data = constant(indices)
    if data is None or data.size == 0 or x.const_value is not None:
        return None
    start = int(data.flat[0])
    stop = start + data.size
    if start < 0 or stop > dims(x)[axis] or (data.ravel() != np.arange(start, stop)).any():
        return None
    return g.reshape(g.slice(x, {axis: slice(start, stop)}), dims(node.outputs[0]))


def _swap_of_last_axes(g: Builder, node: ir.Node) -> ir.Value | None:
    """torch transposes keys between two reshapes, which hide the transpose before them."""
    swap = made_by(operands(node)[0], "Transpose")
    merge = None if swap is None else made_by(operands(swap)[0], "Reshape")
    if swap is None or merge is None or list(attributes(swap)["perm"]) != [0, 2, 1]:
        return None
    x, matrix = operands(merge)[0], dims(merge.outputs[0])[1:]
    if dims(x)[-2:] != matrix or dims(node.outputs[0]) != (*dims(x)[:-2], *matrix[::-1]):
        return None
    return g.move_axis(x, rank(x) - 1, rank(x) - 2)
