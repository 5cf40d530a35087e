"""Translate a graph with state, which typically takes many steps on a few rows each.

Such a step is bound by memory, so what counts is to read each weight once and in order, and to
copy no cache. Nodes that a shortcut leaves without a reader are dropped at the end.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F16, F32, I64, Dims
from ipu_bridge.dialect.operators import MATRIX_PRODUCTS
from ipu_bridge.dialect.state_updates import writes_whole_rows
from ipu_bridge.dialect.values import attributes, dims, dtype, operands, rank
from ipu_bridge.runtime.simulator import kernels
from ipu_bridge.runtime.simulator.translation import Translation, held_as
from ipu_bridge.runtime.simulator.watch import Rounding

# Past this many rows, it costs more to transpose a product than to pack its weight.
_FEW_ROWS = 128


class StateTranslation(Translation):
    def __init__(self, rounding: Rounding | None = None) -> None:
        super().__init__(rounding)
        self._by_output: dict[ir.Value, str] = {}  # weights that are fed as [outputs, inputs]
        self._fed: set[ir.Value] = set()
        self._shapes: dict[str, Dims] = {}  # of the names that were reshaped
        self._reshaped_from: dict[str, str] = {}

    def state_input(self, value: ir.Value) -> str:
        """An input that stays in float32 between steps, if it is half."""
        self._maybe_infinite.add(value)
        return super().fed_constant(value)

    def state_output(self, value: ir.Value) -> str:
        return self.out.output(self._name(value), held_as(dtype(value)), dims(value))

    def fed_constant(self, value: ir.Value) -> str:
        self._fed.add(value)
        return super().fed_constant(value)

    def fed_transposed(self, value: ir.Value) -> str | None:
        is_right_operand = (
            node.op_type in MATRIX_PRODUCTS and index == 1 and not attributes(node).get("transB")
            for node, index in value.uses()
        )
        if rank(value) != 2 or not value.uses() or not all(is_right_operand):
            return None
        name = self._by_output[value] = self.out.input(F32, dims(value)[::-1])
        self._names[value] = self.out.op("Transpose", name, perm=[1, 0])
        return name

    def _in_steps(self, node: ir.Node, inputs: list[str]) -> list[str] | None:
        is_half_gemm = node.op_type == "Gemm" and dtype(node.outputs[0]) == F16
        if is_half_gemm and (product := self._times_weight(node, inputs)):
            return [kernels.finished_gemm(self._rounding, node, product, *inputs[2:])]
        return super()._in_steps(node, inputs)

    def _arithmetic(self, node: ir.Node, inputs: list[str], attrs: dict[str, Any]) -> list[str]:
        shortcut = self._shortcut(node, inputs)
        return [shortcut] if shortcut else super()._arithmetic(node, inputs, attrs)

    def _shortcut(self, node: ir.Node, inputs: list[str]) -> str | None:
        if node.op_type == "Reshape" or _moves_only_ones(node):
            return self._reshaped(inputs[0], dims(operands(node)[0]), dims(node.outputs[0]))
        if node.op_type in MATRIX_PRODUCTS and (product := self._times_weight(node, inputs)):
            return self.out.op("Add", product, inputs[2]) if len(inputs) > 2 else product
        if node.op_type == "MatMul":
            return self._times_groups(node, inputs[0])
        if node.op_type == "ScatterElements" and writes_whole_rows(node):
            return self._scattered_rows(node, *inputs)
        return None

    def _reshaped(self, name: str, shape: Dims, new_shape: Dims) -> str:
        """A chain of reshapes becomes one, or none."""
        self._shapes[name] = shape
        source = self._reshaped_from.get(name, name)
        if self._shapes[source] == new_shape:
            return source
        result = self.out.reshape(source, new_shape)
        self._reshaped_from[result] = source
        return result

    def _times_weight(self, node: ir.Node, inputs: list[str]) -> str | None:
        """ONNX Runtime packs a product's right operand at each run, unless the left is one row.

        So for a few rows the weight goes on the left, where it is read as it lies.
        """
        x, matrix = operands(node)[:2]
        is_by_output = matrix in self._fed and attributes(node).get("transB")
        if not (weight := inputs[1] if is_by_output else self._by_output.get(matrix)):
            return None
        rows, shape = math.prod(dims(x)[:-1]), dims(node.outputs[0])
        if not 1 < rows <= _FEW_ROWS:
            return self.out.times_transposed(inputs[0], weight)
        flat = self._reshaped(inputs[0], dims(x), (rows, dims(x)[-1]))
        product = self.out.op("Transpose", self.out.times_transposed(weight, flat), perm=[1, 0])
        return self._reshaped(product, (rows, shape[-1]), shape)

    def _times_groups(self, node: ir.Node, left: str) -> str | None:
        """Matrices that meet repeats of one matrix, as a group's queries do, are stacked."""
        x, right = operands(node)
        if dims(x)[:-2] != dims(right)[:-2]:
            return None
        swap = _before_regrouping(right).producer()
        is_transposed = swap is not None and _swaps_last_axes(swap)
        if swap and is_transposed:
            right = operands(swap)[0]
        if (source := _before_repeating(right)) is None:
            return None
        matrix, shape = dims(right)[-2:], dims(node.outputs[0])
        groups = math.prod(dims(source)) // math.prod(matrix)
        rows = math.prod(dims(x)[:-1]) // groups
        left = self._reshaped(left, dims(x), (groups, rows, dims(x)[-1]))
        shared = self._reshaped(self._name(source), dims(source), (groups, *matrix))
        if is_transposed:
            product = self.out.times_transposed(left, shared)
        else:
            product = self.out.op("MatMul", left, shared)
        return self._reshaped(product, (groups, rows, shape[-1]), shape)

    def _scattered_rows(self, node: ir.Node, x: str, _: str, updates: str) -> str | None:
        """ScatterND copies a row at a time, where ScatterElements looks up every element."""
        out, (data, indices, _values) = self.out, operands(node)
        *outer, width = dims(indices)
        if width != dims(data)[-1]:
            return None
        column = out.op("Slice", self._name(indices), *(out.ints([n]) for n in (0, 1, len(outer))))
        is_scattered = np.arange(len(outer)) == attributes(node)["axis"]
        places = np.moveaxis(np.indices(outer, I64), 0, -1) * ~is_scattered
        positions = out.cast(self._refusing_negatives(column), I64)
        moved = out.op("Mul", positions, out.constant(is_scattered, I64))
        return out.op("ScatterND", x, out.op("Add", moved, out.constant(places)), updates)


def _moves_only_ones(node: ir.Node) -> bool:
    if node.op_type != "Transpose":
        return False
    long = [axis for axis in attributes(node)["perm"] if dims(operands(node)[0])[axis] > 1]
    return long == sorted(long)


def _swaps_last_axes(node: ir.Node) -> bool:
    last = rank(node.outputs[0]) - 1
    swapped = [*range(last - 1), last, last - 1]
    return node.op_type == "Transpose" and list(attributes(node)["perm"]) == swapped


def _before_regrouping(matrices: ir.Value) -> ir.Value:
    """The same matrices, before any reshape of only the axes that count them."""
    node = matrices.producer()
    if node and node.op_type == "Reshape" and dims(operands(node)[0])[-2:] == dims(matrices)[-2:]:
        return _before_regrouping(operands(node)[0])
    return matrices


def _before_repeating(matrices: ir.Value) -> ir.Value | None:
    """The value whose matrices these are, each several times in a row."""
    node = matrices.producer()
    while node is not None and node.op_type == "Reshape":
        node = operands(node)[0].producer()
    if node is None or node.op_type != "Expand":
        return None
    source, shape = operands(node)[0], dims(node.outputs[0])
    repeats_each = len(shape) > 2 and dims(source) == (*shape[:-3], 1, *shape[-2:])
    return source if repeats_each and shape[-2:] == dims(matrices)[-2:] else None
