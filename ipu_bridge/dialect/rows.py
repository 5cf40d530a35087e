"""Find where a graph mixes the rows of a batch, which must not happen if rows are split or padded.

A value's batch is followed as its stride in the flattened tensor, so that it survives reshaping.
Where it cannot be followed it is let go: what is found is certain, but not all may be found.
"""

from __future__ import annotations

import itertools
import math

import numpy as np
import onnx_ir as ir

from ipu_bridge.dialect.operators import ELEMENTWISE
from ipu_bridge.dialect.values import attributes, constant, dims, operands, rank, scalar

_ALONG_AXIS = frozenset({"ArgMax", "ArgMin", "TopK", "Softmax", "LogSoftmax"})
_SCATTERS = frozenset({"ScatterElements", "ScatterReduce"})
# Row numbers are harmless once they have served as indices, so only these pass them on.
_KEEPS_NUMBERS = frozenset(
    {"Add", "Sub", "Mul", "Cast", "Concat", "Identity", "Reshape", "Transpose"}
)
_MIXED = -1
Rows = tuple[int, ...]


def follow_rows(graph: ir.Graph, batch: int) -> tuple[ir.Node | None, dict[ir.Value, int]]:
    """The first node that mixes or numbers rows, and the outputs' batch axes where they are known.

    Every input has `batch` rows along axis 0.
    """
    strides = {value: math.prod(dims(value)[1:]) for value in graph.inputs if batch > 1}
    picked: dict[ir.Value, Rows] = {}  # what comes from only some rows, as in a loop over them
    numbered: dict[ir.Value, ir.Node] = {}  # what tells a row's place in the batch, and since when
    for node in graph:
        followed = [(i, v) for i, v in enumerate(node.inputs) if v is not None and v in strides]
        marks = [numbered[v] for v in node.inputs if v is not None and v in numbered]
        if len(marks) == 1 and node.op_type in _KEEPS_NUMBERS:
            numbered[node.outputs[0]] = marks[0]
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
        found: dict[ir.Value, set[int]] = {y: set() for y in node.outputs}
        for index, value in followed:
            for axis, size in enumerate(dims(value)):
                within, rest = divmod(strides[value], math.prod(dims(value)[axis + 1 :]))
                if rest or size % (within * batch):
                    continue
                if size == batch and not index:
                    picked.update(_picked_rows(node, axis, batch))
                for y in node.outputs:
                    moved = None if y in picked else _destination(node, index, value, axis, y)
                    if moved == _MIXED:
                        return node, {}
                    if moved is not None and dims(y)[moved : moved + 1] == (size,):
                        found[y].add(within * math.prod(dims(y)[moved + 1 :]))
                        if size == batch and _differs_by_row(node, moved, batch):
                            if marks:  # this may well undo the first
                                numbered.pop(y, None)
                            else:
                                numbered[y] = node
        if any(len(places) > 1 for places in found.values()):  # each row meets every other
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
    """Whether it joins in a constant that differs along this axis of its result."""
    from_end = axis - rank(node.outputs[0])
    for value in operands(node) if node.op_type in ("Add", "Sub", "Mul", "Concat") else ():
        source = value.producer()
        data = constant(source.inputs[0] if source and source.op_type == "Expand" else value)
        if data is not None and data.ndim >= -from_end and data.shape[from_end] == batch:
            return len({row.tobytes() for row in np.moveaxis(data, from_end, 0)}) > 1
    return False


def _picked_rows(node: ir.Node, axis: int, batch: int) -> dict[ir.Value, Rows]:
    """For a node that takes known rows from its first operand, which has them along `axis`."""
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


def _destination(node: ir.Node, index: int, x: ir.Value, axis: int, y: ir.Value) -> int | None:
    """The axis of `y` that this axis of an operand becomes."""
    op, attrs, from_end = node.op_type, attributes(node), axis - rank(x)
    if op in ELEMENTWISE or (op == "Expand" and not index):
        return rank(y) + from_end
    if op == "Transpose":
        return list(attrs["perm"]).index(axis)
    if op in ("MatMul", "Gemm"):
        is_transposed = index == 1 and attrs.get("transB")
        if index < 2 and from_end == (-1 if not index or is_transposed else -2):
            return _MIXED
        return rank(y) + from_end + bool(is_transposed)
    if op == "Gather":
        if index:
            return attrs["axis"] + axis
        return (
            None if axis == attrs["axis"] else axis if axis < attrs["axis"] else rank(y) + from_end
        )
    if op in ("LSTM", "GRU", "RNN"):
        return _MIXED if (index, axis) == (0, 0) else rank(y) - 2 if axis == 1 else None
    across = attrs.get("axes") or attrs.get("dimensions") or []
    if op in _ALONG_AXIS or op == "CumSum":
        across = [attrs["axis"] if op in _ALONG_AXIS else scalar(node.inputs[1])]
    if op == "GroupNormalization" and axis:
        return _MIXED
    if op in _SCATTERS and axis == attrs["axis"]:
        return None
    if axis in across:
        return _MIXED
    return axis - sum(other < axis for other in across) * (rank(y) < rank(x))
