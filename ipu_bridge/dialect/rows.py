"""Find where a graph mixes the rows of a batch, which must not happen if rows are split or padded.

A value's batch is followed as its stride in the flattened tensor, so that it survives reshaping.
Where the batch cannot be followed, the search drops it. So a node that is reported does mix rows,
but some mixing may go unseen.
"""

from __future__ import annotations

import itertools
import math

import numpy as np
import onnx_ir as ir

from ipu_bridge.dialect.operators import MIXED, OPERATORS, KernelKind, operators_with
from ipu_bridge.dialect.values import attributes, constant, dims, operands, rank

_SCATTERS = operators_with(KernelKind.SCATTER)
# Row numbers are harmless once they have served as indices, so they are followed only through
# the operators that compute indices.
_KEEPS_NUMBERS = frozenset(
    {"Add", "Sub", "Mul", "Cast", "Concat", "Identity", "Reshape", "Transpose"}
)
Rows = tuple[int, ...]


def follow_rows(graph: ir.Graph, batch: int) -> tuple[ir.Node | None, dict[ir.Value, int]]:
    """The first node that mixes or numbers rows, and the outputs' batch axes where they are known.

    Every input has `batch` rows along axis 0.
    """
    strides = {value: math.prod(dims(value)[1:]) for value in graph.inputs if batch > 1}
    picked: dict[ir.Value, Rows] = {}  # values taken from some rows only, as in a loop over them
    # Values that depend on a row's position in the batch, each with the node that made it so.
    numbered: dict[ir.Value, ir.Node] = {}
    for node in graph:
        followed = [(i, v) for i, v in enumerate(node.inputs) if v is not None and v in strides]
        numbering = [numbered[v] for v in node.inputs if v is not None and v in numbered]
        if len(numbering) == 1 and node.op_type in _KEEPS_NUMBERS:
            numbered[node.outputs[0]] = numbering[0]
        if parts := [picked[v] for v in node.inputs if v is not None and v in picked]:
            joined = tuple(dict.fromkeys(itertools.chain(*parts)))
            if node.op_type in _SCATTERS or (node.op_type == "Concat" and followed):
                continue
            if node.op_type != "Concat" and (followed or len(set(parts)) > 1):
                return node, {}
            if node.op_type != "Concat" or joined != tuple(range(batch)):
                picked.update(dict.fromkeys(node.outputs, joined))
            continue
        if node.op_type == "Reshape":
            strides.update((node.outputs[0], strides[value]) for _, value in followed)
            continue
        axis_rule = OPERATORS[node.op_type].axes
        found: dict[ir.Value, set[int]] = {y: set() for y in node.outputs}
        for index, value in followed:
            for axis, size in enumerate(dims(value)):
                within, rest = divmod(strides[value], math.prod(dims(value)[axis + 1 :]))
                if rest or size % (within * batch):
                    continue
                if size == batch and index == 0:
                    picked.update(_picked_rows(node, axis, batch))
                for y in node.outputs:
                    moved = None if y in picked else axis_rule(node, index, axis, y)
                    if moved == MIXED:
                        return node, {}
                    if moved is not None and dims(y)[moved : moved + 1] == (size,):
                        found[y].add(within * math.prod(dims(y)[moved + 1 :]))
                        if size == batch and _differs_by_row(node, moved, batch):
                            if numbering:  # a second offset per row may cancel the first
                                numbered.pop(y, None)
                            else:
                                numbered[y] = node
        # With the batch on two axes of one result, each row meets every other.
        if any(len(places) > 1 for places in found.values()):
            return node, {}
        strides.update((y, places.pop()) for y, places in found.items() if places)
    axes = {
        y: axis
        for y in graph.outputs
        for axis, size in enumerate(dims(y))
        if size == batch and strides.get(y) == math.prod(dims(y)[axis + 1 :])
    }
    lost = (y for y in graph.outputs if y in picked or (y in strides and y not in axes))
    culprits = [*(y.producer() for y in lost), *map(numbered.get, graph.outputs)]
    return next((node for node in culprits if node is not None), None), axes


def _differs_by_row(node: ir.Node, axis: int, batch: int) -> bool:
    """Whether the node has a constant operand that differs along this axis of its result."""
    from_end = axis - rank(node.outputs[0])
    for value in operands(node) if node.op_type in ("Add", "Sub", "Mul", "Concat") else ():
        source = value.producer()
        data = constant(source.inputs[0] if source and source.op_type == "Expand" else value)
        if data is not None and data.ndim >= -from_end and data.shape[from_end] == batch:
            return len({row.tobytes() for row in np.moveaxis(data, from_end, 0)}) > 1
    return False


def _picked_rows(node: ir.Node, axis: int, batch: int) -> dict[ir.Value, Rows]:
    """The rows that each result takes from the first operand, whose batch is along `axis`."""
    y, is_along = node.outputs[0], attributes(node).get("axis") == axis
    known = [constant(value) for value in node.inputs[1:]]
    numbers = [data.ravel().tolist() for data in known if data is not None]
    if node.op_type == "Split" and is_along:
        rows = iter(range(batch))
        return {part: tuple(itertools.islice(rows, dims(part)[axis])) for part in node.outputs}
    if node.op_type == "Slice" and dims(y)[axis] < batch:
        start = numbers[0][numbers[2].index(axis)]
        return {y: tuple(range(start, start + dims(y)[axis]))}
    if node.op_type == "Gather" and is_along and numbers:
        taken = tuple(dict.fromkeys(numbers[0]))
        return {} if taken == tuple(range(batch)) else {y: taken}
    return {}
