"""Expand only as much of a small weight as is needed at once, and pack it if it has few bits.

A lookup takes its rows first, and a large product is cut by columns, so no sum changes its order.
Each product expands its weight for itself, even if another product has the same one.
PopART orders operators for the least live memory, which puts each expansion just before its reader.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import I64, DType
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.rewrite import rewrite
from ipu_bridge.dialect.values import (
    attributes,
    constant,
    dims,
    dtype,
    is_constant,
    nbytes,
    operands,
    rank,
)
from ipu_bridge.lowering.idioms.small_weights import (
    PIECE_BYTES,
    behind_barrier,
    with_folding_barrier,
)
from ipu_bridge.lowering.passes.small_weights.packing import Packed, pack, unpack

_ARITHMETIC = ("Add", "Sub", "Mul", "Cast")
_VIEWS = ("Reshape", "Transpose", "Slice")
_MOST_STEPS = 12  # from a weight's bytes to its reader

# Takes the wanted part of a constant, along an axis.
_Take = Callable[[ir.Value, int], ir.Value]


def expand_in_pieces(graph: ir.Graph) -> None:
    weights = _Weights()
    # Lookups come first, to tell the products which weights must stay in one piece.
    for rewriter in (weights.lookup, weights.product, weights.whole):
        rewrite(graph, rewriter)


class _Weights:
    """The small weights of one graph, as they are held on the device."""

    def __init__(self) -> None:
        self._packed: dict[tuple[ir.Value, int | None], Packed] = {}
        self._pieces: dict[tuple[ir.Value, int, int, int], ir.Value] = {}
        self._tables: dict[ir.Value, int] = {}  # the constants that are looked up, and the axis

    def lookup(self, g: Builder, node: ir.Node) -> ir.Value | None:
        if node.op_type != "Gather":
            return None
        (table, indices), axis = operands(node), attributes(node)["axis"]
        if not _is_divisible_weight(table, axis):
            return None
        flat = g.reshape(indices, [-1])

        def rows(data: ir.Value, along: int) -> ir.Value:
            self._tables[data] = along
            return g.gather(data, flat, along)

        return g.reshape(self._part(g, table, axis, rows), dims(node.outputs[0]))

    def product(self, g: Builder, node: ir.Node) -> ir.Value | None:
        if node.op_type != "Gemm":
            return None
        (x, weight, *biases), attrs = operands(node), attributes(node)
        axis, columns = 0 if attrs.get("transB") else 1, dims(node.outputs[0])[1]
        count = min(-(-nbytes(weight) // PIECE_BYTES), columns)
        if not _is_divisible_weight(weight, axis) or (count < 2 and not _is_shared(weight)):
            return None
        edges, pieces = np.linspace(0, columns, count + 1, dtype=int).tolist(), []
        for span in map(slice, edges, edges[1:]):
            piece = self._part(g, weight, axis, functools.partial(self._span, g, span))
            own = [g.slice(b, {-1: span}) if dims(b)[-1:] == (columns,) else b for b in biases]
            pieces.append(g.op("Gemm", x, piece, *own, **attrs))
        return g.concat(pieces, 1)

    def whole(self, g: Builder, node: ir.Node) -> ir.Value | None:
        weight = behind_barrier(operands(node)[0]) if node.op_type == "Cast" else None
        if weight is None or not marks.BITS.is_on(weight) or dtype(node.outputs[0]).kind != "f":
            return None
        spared = next((axis for known, axis in self._packed if known is weight), None)
        return self._levels(g, weight, dtype(node.outputs[0]), spared, None)

    def _span(self, g: Builder, span: slice, data: ir.Value, axis: int) -> ir.Value:
        """A table's piece is a view on the device. Any other is a constant, free to be placed."""
        if data not in self._tables:
            key = (data, axis, span.start, span.stop)
            if key not in self._pieces:
                piece = self._pieces[key] = g.slice(data, {axis: span})
                if data.name and piece.name is None:
                    piece.name = f"{data.name}[{span.start}:{span.stop}]"
            return self._pieces[key]
        shape = (1, *dims(data))
        (unfolded,) = g.emit("Expand", [data, g.const(shape, I64)], {}, [(dtype(data), shape)])
        return g.slice(g.reshape(unfolded, dims(data)), {axis: span})

    def _levels(
        self, g: Builder, weight: ir.Value, element: DType, axis: int | None, take: _Take | None
    ) -> ir.Value:
        if (weight, axis) not in self._packed:
            self._packed[weight, axis] = pack(weight, axis)
        packed = self._packed[weight, axis]
        data = packed.data if take is None or axis is None else take(packed.data, axis)
        return unpack(g, packed, g.cast(with_folding_barrier(g, data), element))

    def _part(self, g: Builder, value: ir.Value, axis: int, take: _Take) -> ir.Value:
        """Compute a part of the value from the same parts of its constants."""
        if (node := value.producer()) is None:
            return take(value, axis)
        inputs, attrs = operands(node), attributes(node)
        if node.op_type == "Cast" and (weight := behind_barrier(inputs[0])):
            return self._levels(g, weight, dtype(value), axis, take)
        for index, along in (_operand_axes(node, axis) or {}).items():
            inputs[index] = part = self._part(g, inputs[index], along, take)
            length = dims(part)[along]
        if node.op_type == "Reshape":
            return g.reshape(inputs[0], (*dims(value)[:axis], length, *dims(value)[axis + 1 :]))
        return g.op(node.op_type, *inputs, **attrs)


def _is_divisible_weight(value: ir.Value, axis: int, steps: int = _MOST_STEPS) -> bool:
    """Whether the value is expanded from bytes, by steps that keep the parts of an axis apart."""
    node = value.producer()
    if node is None or not steps or dtype(value).kind != "f":
        return False
    inputs = operands(node)
    if node.op_type == "Cast" and behind_barrier(inputs[0]):
        return True
    axes = _operand_axes(node, axis) or {}
    is_from_constants = all(is_constant(other) for other in inputs[1:])
    return is_from_constants and 0 in axes and _is_divisible_weight(inputs[0], axes[0], steps - 1)


def _is_shared(weight: ir.Value) -> bool:
    """Whether its floats would wait for another reader. Slices of one weight are read in a row."""
    while (node := weight.producer()) is not None and dtype(weight).kind == "f":
        if len(weight.uses()) > 1:
            return True
        if node.op_type == "Slice":
            break
        weight = operands(node)[0]
    return False


def _operand_axes(node: ir.Node, axis: int) -> dict[int, int] | None:
    """For each operand that varies along this axis of the result, its own axis."""
    inputs, shape = operands(node), dims(node.outputs[0])
    if node.op_type in _ARITHMETIC:
        aligned = {index: axis - len(shape) + rank(x) for index, x in enumerate(inputs)}
        return {i: own for i, own in aligned.items() if own >= 0 and dims(inputs[i])[own] > 1}
    if node.op_type not in _VIEWS:
        return None
    source = dims(inputs[0])
    if node.op_type == "Transpose":
        return {0: attributes(node)["perm"][axis]}
    if node.op_type == "Slice":
        cut = constant(inputs[3]) if len(inputs) > 3 else None
        return {0: axis} if cut is not None and axis not in cut else None
    for own, size in enumerate(source):
        if size == shape[axis] and math.prod(source[:own]) == math.prod(shape[:axis]):
            return {0: own}
    return None
