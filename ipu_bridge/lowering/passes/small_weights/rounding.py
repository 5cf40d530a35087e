"""Round a float model's matrices and tables to 8 or 4 bits, for the option `weights`."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F32, I8, Array
from ipu_bridge.dialect.absent import AbsentTensor
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.loops import with_bodies
from ipu_bridge.dialect.operators import MOVEMENT
from ipu_bridge.dialect.values import (
    attributes,
    constant,
    dims,
    dtype,
    is_constant,
    is_pinned,
    new_absent,
    new_constant,
    origins,
    rank,
)
from ipu_bridge.lowering.idioms.small_weights import FOLDED_ELEMENTS, expanded_in_blocks
from ipu_bridge.lowering.passes.cleanup import merge_duplicates
from ipu_bridge.lowering.passes.split_weights import split_large_weights

_GROUP = 64  # 4-bit weights that share a scale, which then adds at most half a bit to each
_SHORTEST_ROW = 16  # a shorter one saves little beside its scale
_NOT_LEARNT = ("DFT", "STFT", "Resize", "Upsample")  # their rules make matrices of their own
_NEED_EXACT_ROWS = ("Softmax", "LogSoftmax", "Floor", "Ceil", "NearbyInt", "Sin", "Cos")
_ELEMENTS_AT_ONCE = 2**20  # which bounds the host's temporaries


class _Rounded(NamedTuple):
    levels: ir.Value
    scale: ir.Value
    group: int  # the levels that share a scale


def quantize_weights(
    graph: ir.Graph, *, bits: int, keep: Collection[str], limit: int | None
) -> None:
    """Layers that `keep` names keep their floats. No rounded weight has more than `limit` bytes."""
    if limit:
        split_large_weights(graph, limit * 8 * F32.itemsize // (bits + 1))
        merge_duplicates(graph)
    readers = [node for scope in with_bodies(graph) for node in scope]
    for weight in dict.fromkeys(value for node in readers for value in node.inputs if value):
        uses = [use for use in weight.uses() if use.node.graph is not None]
        axes = [_summed_axis(node, index, keep) for node, index in uses]
        if None in axes or not _is_worth_rounding(weight):
            continue
        axis = 1 if 1 in axes else 0  # a table's rows must each have their own scales
        if dims(weight)[axis] < _SHORTEST_ROW or not (rounded := _rounded(weight, axis, bits)):
            continue
        for node, index in uses:
            assert node.graph is not None
            g = Builder(node.graph)
            g.move_before(node)
            levels, scale, group = rounded
            real = expanded_in_blocks(g, levels, scale, None, axis, group, bits)
            real = g.slice(real, {axis: slice(dims(weight)[axis])})
            node.replace_input_with(index, g.cast(real, dtype(weight)))
    for scope in with_bodies(graph):  # so that a tied weight's readers share its constants
        merge_duplicates(scope)


def _is_worth_rounding(weight: ir.Value) -> bool:
    is_matrix = is_constant(weight) and rank(weight) == 2 and dtype(weight).kind == "f"
    return is_matrix and dims(weight)[0] * dims(weight)[1] > FOLDED_ELEMENTS


def _summed_axis(node: ir.Node, index: int, keep: Collection[str]) -> int | None:
    """The axis of the operand that one result reads whole, if the node may take it rounded."""
    names = {node.op_type}.union(*origins(node))
    if is_pinned(node) or not names.isdisjoint(keep) or not names.isdisjoint(_NOT_LEARNT):
        return None
    if (node.op_type, index) == ("Gemm", 1):
        return 1 if attributes(node).get("transB") else 0
    if (node.op_type, index) == ("Gather", 0) and attributes(node)["axis"] == 0:
        return 1 if _are_embeddings(node.outputs[0]) else None
    return None


def _are_embeddings(rows: ir.Value) -> bool:
    """Rotary tables only multiply activations, masks reach a Softmax, and codes are compared."""
    seen, pending, is_only_a_factor = set[ir.Node](), [rows], True
    while pending:
        value = pending.pop()
        is_only_a_factor &= not value.is_graph_output()
        for node in set(value.consumers()) - seen:
            seen.add(node)
            if node.op_type in _NEED_EXACT_ROWS or dtype(node.outputs[0]).kind != "f":
                return False
            is_scaling = node.op_type == "Mul" and any(map(is_constant, node.inputs))
            is_view = node.op_type in MOVEMENT or node.op_type in ("Cast", "Neg") or is_scaling
            is_only_a_factor &= is_view or node.op_type == "Mul"
            if is_view or node.op_type in ("Add", "Where"):
                pending += node.outputs
    return not is_only_a_factor


def _rounded(weight: ir.Value, axis: int, bits: int) -> _Rounded | None:
    """The levels are filled up to whole groups. None for a matrix that is not all finite."""
    count, length = dims(weight)[1 - axis], dims(weight)[axis]
    group = length if bits == 8 else -(-length // max(length // _GROUP, 1))
    groups, name = -(-length // group), weight.name or "weight"
    levels_shape, scale_shape = (
        (count, n) if axis else (n, count) for n in (groups * group, groups)
    )
    if (data := constant(weight)) is None:
        unknown = new_absent(AbsentTensor(I8, levels_shape), name)
        return _Rounded(unknown, new_absent(AbsentTensor(F32, scale_shape), f"{name}/scale"), group)
    levels, scale = np.empty(levels_shape, I8), np.empty(scale_shape, F32)
    rows, row_levels, row_scales = (x if axis else x.T for x in (data, levels, scale))
    step = max(_ELEMENTS_AT_ONCE // length, 1)
    for start in range(0, count, step):
        span = slice(start, start + step)
        some = np.pad(rows[span].astype(F32), [(0, 0), (0, groups * group - length)])
        if not np.isfinite(some).all():
            return None
        own, row_scales[span] = _nearest_levels(some.reshape(-1, groups, group), bits)
        row_levels[span] = own.reshape(len(some), -1)
    return _Rounded(new_constant(levels, name), new_constant(scale, f"{name}/scale"), group)


def _nearest_levels(groups: Array, bits: int) -> tuple[Array, Array]:
    """There is one more level below zero than above, so the largest magnitude takes that one."""
    low, high, lowest = groups.min(-1), groups.max(-1), -(2 ** (bits - 1))
    extreme, opposite = np.where(high > -low, high, low), np.where(high > -low, low, high)
    scale = extreme / lowest
    # The other end must be within half a step of the highest level.
    needed = np.where(np.sign(opposite) == np.sign(scale), np.abs(opposite) / (-lowest - 0.5), 0)
    scale = np.copysign(np.maximum(np.abs(scale), needed), scale)
    levels = np.rint(groups / np.where(scale == 0, 1, scale)[..., None])
    return levels.clip(lowest, -lowest - 1), scale
