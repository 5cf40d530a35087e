"""Emit dialect nodes, with their types inferred and constants folded on the way."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F32, I8, I32, I64, U8, Array, Dims, DType
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.absent import fold
from ipu_bridge.dialect.evaluate import evaluate
from ipu_bridge.dialect.marks import Origin
from ipu_bridge.dialect.operators import (
    DATA,
    ELEMENTWISE,
    OPERATORS,
    STATIC_FLOATS,
    STATIC_INTS,
    infer,
)
from ipu_bridge.dialect.shapes import broadcast
from ipu_bridge.dialect.values import (
    absent,
    constant,
    dims,
    dtype,
    is_absent,
    is_constant,
    is_pinned,
    new_absent,
    new_constant,
    new_value,
    onnx_code,
    origins,
    rank,
)
from ipu_bridge.errors import Refusal

MAX_FOLDED_BYTES = 2**30  # how much larger than its operands a folded constant may be
MAX_FOLDED_TOTAL_BYTES = 4 * 2**30  # the same limit for all of a graph's constants together
_SHARED_BYTES = 256  # equal constants up to this size are one value

# A number or list takes the dtype that its place calls for; an array keeps its own.
Operand = ir.Value | Array | np.generic | Sequence[float] | float | None


@dataclass
class _Constants:
    """What the builders of one graph share."""

    small: dict[tuple[DType, Dims, bytes], ir.Value] = field(default_factory=dict)
    folded_bytes: int = 0


class Builder:
    """Adds nodes to a graph, and folds those whose operands are all constants.

    It owns the place where new nodes go (the end, unless `move_before` was called) and the origins
    that they get. Any dtype is taken here, int64 and float64 included; later passes fit them to
    the device. Folding an absent weight gives another, by the operator's shape rule alone.
    """

    def __init__(self, graph: ir.Graph, origins: Sequence[Origin] = ()) -> None:
        self.graph = graph
        self.origins = tuple(origins)
        self.pinned = False
        self._before: ir.Node | None = None
        self._constants: _Constants = marks.BUILDER_CONSTANTS.setdefault(graph, _Constants())

    def move_before(self, node: ir.Node) -> None:
        """From here on, new nodes go before `node` and take over its origins and pinning."""
        self._before, self.origins, self.pinned = node, origins(node), is_pinned(node)

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        """Nodes made inside keep their dtype in half precision: for coordinates and counts."""
        before, self.pinned = self.pinned, True
        try:
            yield
        finally:
            self.pinned = before

    def const(self, data: Any, element: DType | None = None, name: str | None = None) -> ir.Value:
        array = np.asarray(data, element)
        if name is not None or array.nbytes > _SHARED_BYTES:
            return new_constant(array, name)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants.small:
            self._constants.small[key] = new_constant(array)
        return self._constants.small[key]

    def reserve(self, shape: Sequence[int], element: DType, operand_bytes: int = 0) -> None:
        """Refuse, before it is computed, a constant that is out of proportion to the model."""
        size = math.prod(shape) * element.itemsize
        growth = max(0, size - operand_bytes)
        if growth > MAX_FOLDED_BYTES:
            limit = f"the limit is {MAX_FOLDED_BYTES / 2**30:g} GiB for one"
        elif self._constants.folded_bytes + growth > MAX_FOLDED_TOTAL_BYTES:
            limit = f"the limit is {MAX_FOLDED_TOTAL_BYTES / 2**30:g} GiB for all together"
        else:
            self._constants.folded_bytes += growth
            return
        raise Refusal(
            f"it would fold to a constant of shape {tuple(shape)}, {size / 2**30:.3g} GiB; {limit}",
            "Use smaller input shapes, or check the model's shape constants.",
        )

    def op(self, op_type: str, *operands: Operand, **attrs: Any) -> ir.Value:
        """The first result of a dialect operator."""
        return self.multi(op_type, *operands, **attrs)[0]

    def multi(self, op_type: str, *operands: Operand, **attrs: Any) -> Sequence[ir.Value]:
        """All results of a dialect operator."""
        inputs = self._as_values(op_type, operands)
        results = infer(op_type, inputs, attrs)
        for _, shape in results:
            if max(shape, default=0) >= 2**31:
                raise Refusal(f"its result of shape {shape} has an axis too long for 32 bits")
        if all(0 in shape for _, shape in results):
            return [self.const(np.empty(shape, element)) for element, shape in results]
        if (
            not all(is_constant(value) for value in inputs if value is not None)
            or not OPERATORS[op_type].pure
            or _keeps_weights_quantised(op_type, inputs[0], results[0])
        ):
            return self.emit(op_type, inputs, attrs, results)
        # A report can then name a transposed weight.
        name = inputs[0].name if op_type == "Transpose" and inputs[0] is not None else None
        if any(map(is_absent, inputs)):
            known = [absent(value) if is_absent(value) else constant(value) for value in inputs]
            keeps_order = op_type in ELEMENTWISE or op_type in ("Cast", "Concat")
            return [new_absent(x, name) for x in fold(op_type, known, attrs, results, keeps_order)]
        data = [constant(value) for value in inputs]
        # Repeating one operand in a Concat is growth too, so only distinct ones count.
        operand_bytes = sum({id(d): d.nbytes for d in data if d is not None}.values())
        for element, shape in results:
            self.reserve(shape, element, operand_bytes)
        return [self.const(array, name=name) for array in evaluate(op_type, data, attrs, results)]

    def emit(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attrs: Mapping[str, Any],
        results: Sequence[tuple[DType, Dims]],
    ) -> Sequence[ir.Value]:
        """Add the node as it is, without folding."""
        operator = OPERATORS[op_type]
        node = ir.Node(
            operator.domain,
            op_type,
            inputs,
            [_attribute(name, value, operator.attributes[name]) for name, value in attrs.items()],
            outputs=[new_value(element, shape) for element, shape in results],
        )
        marks.ORIGINS.set(node, self.origins)
        if self.pinned:
            marks.PINNED.set(node, True)
        if self._before is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self._before, node)
        return node.outputs

    def _as_values(self, op_type: str, operands: Sequence[Operand]) -> list[ir.Value | None]:
        role = OPERATORS[op_type].role
        inputs: list[ir.Value | None] = []
        for index, operand in enumerate(operands):
            if operand is None or isinstance(operand, ir.Value):
                inputs.append(operand)
            elif role(index) in (STATIC_INTS, STATIC_FLOATS):
                inputs.append(self.const(operand, I64 if role(index) == STATIC_INTS else F32))
            elif isinstance(operand, np.ndarray | np.generic):
                inputs.append(self.const(operand))
            elif role(index) == DATA:
                peers = [o for i, o in enumerate(operands) if role(i) == DATA]
                inputs.append(self.const(operand, _shared_dtype(peers)))
            else:
                inputs.append(self.const(operand, I32))
        while inputs and inputs[-1] is None:
            inputs.pop()
        return inputs

    def add(self, a: Operand, b: Operand) -> ir.Value:
        return self.op("Add", a, b)

    def sub(self, a: Operand, b: Operand) -> ir.Value:
        return self.op("Sub", a, b)

    def mul(self, a: Operand, b: Operand) -> ir.Value:
        return self.op("Mul", a, b)

    def div(self, a: Operand, b: Operand) -> ir.Value:
        return self.op("Div", a, b)

    def where(self, condition: Operand, a: Operand, b: Operand) -> ir.Value:
        return self.op("Where", condition, a, b)

    # The methods below take negative axes, and emit nothing where nothing would change.

    def cast(self, x: ir.Value, element: DType) -> ir.Value:
        return x if dtype(x) == element else self.op("Cast", x, to=onnx_code(element))

    def full(self, shape: Sequence[int], fill: float, element: DType) -> ir.Value:
        return self.expand(self.const(fill, element), shape)

    def reshape(self, x: ir.Value, shape: Sequence[int]) -> ir.Value:
        """One size may be -1. A 0 means an empty axis."""
        target = [int(size) for size in shape]
        if target.count(-1) == 1 and 0 not in target:
            target[target.index(-1)] = math.prod(dims(x)) // -math.prod(target)
        if tuple(target) == dims(x):
            return x
        before = x.producer()
        if before is not None and before.op_type == "Reshape" and before.inputs[0] is not None:
            return self.reshape(before.inputs[0], target)
        return self.op("Reshape", x, target)

    def unsqueeze(self, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        """`axes` are positions in the result."""
        shape = list(dims(x))
        for axis in sorted(wrap_axis(axis, rank(x) + len(axes)) for axis in axes):
            shape.insert(axis, 1)
        return self.reshape(x, shape)

    def expand(self, x: ir.Value, shape: Sequence[int]) -> ir.Value:
        target = broadcast(dims(x), tuple(shape))
        if math.prod(target) == math.prod(dims(x)) > 0:
            return self.reshape(x, target)
        return self.op("Expand", x, target)

    def transpose(self, x: ir.Value, perm: Sequence[int]) -> ir.Value:
        order = [wrap_axis(axis, rank(x)) for axis in perm]
        if sorted(order) == list(range(rank(x))):
            before = x.producer()
            if before is not None and before.op_type == "Transpose" and before.inputs[0]:
                first = before.attributes["perm"].as_ints()
                return self.transpose(before.inputs[0], [first[axis] for axis in order])
            moving = [axis for axis in order if dims(x)[axis] != 1]
            if moving == sorted(moving):
                return self.reshape(x, [dims(x)[axis] for axis in order])
        return self.op("Transpose", x, perm=order)

    def move_axis(self, x: ir.Value, source: int, destination: int) -> ir.Value:
        order = list(range(rank(x)))
        order.insert(wrap_axis(destination, rank(x)), order.pop(wrap_axis(source, rank(x))))
        return self.transpose(x, order)

    def concat(self, parts: Sequence[ir.Value], axis: int) -> ir.Value:
        axis = wrap_axis(axis, rank(parts[0]))
        parts = [part for part in parts if 0 not in dims(part)] or parts
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=axis)

    def split(self, x: ir.Value, sizes: Sequence[int], axis: int) -> list[ir.Value]:
        axis = wrap_axis(axis, rank(x))
        filled = [size for size in sizes if size]
        whole = filled in ([dims(x)[axis]], []) and sum(sizes) == dims(x)[axis]
        parts = iter([x] if whole else self.multi("Split", x, axis=axis, split=filled))
        return [next(parts) if size else self.slice(x, {axis: slice(0)}) for size in sizes]

    def slice(self, x: ir.Value, ranges: Mapping[int, slice]) -> ir.Value:
        """Python's slices, by axis, with any step."""
        bounds, flipped, strides = {}, [], [1] * rank(x)
        for given, part in ranges.items():
            axis = wrap_axis(given, rank(x))
            taken = range(dims(x)[axis])[part]
            low, high = sorted((taken[0], taken[-1])) if taken else (0, -1)
            if high + 1 - low != dims(x)[axis]:
                bounds[axis] = (low, high + 1)
            if len(taken) > 1:
                strides[axis] = abs(taken.step)
                if taken.step < 0:
                    flipped.append(axis)
        if bounds:
            starts, ends = zip(*bounds.values(), strict=True)
            x = self.op("Slice", x, starts, ends, list(bounds))
        if flipped:
            x = self.op("Reverse", x, dimensions=flipped)
        return self.op("Subsample", x, strides=strides) if max(strides, default=1) > 1 else x

    def gather(self, x: ir.Value, indices: Operand, axis: int) -> ir.Value:
        """The indices must not be negative: PopART does not wrap them."""
        return self.op("Gather", x, indices, axis=wrap_axis(axis, rank(x)))

    def reduce(
        self, op_type: str, x: ir.Value, axes: Sequence[int], keepdims: bool = False
    ) -> ir.Value:
        """ReduceSum, ReduceProd, ReduceMax, ReduceMin or ReduceMean; no axes means no change."""
        wrapped = sorted({wrap_axis(axis, rank(x)) for axis in axes})
        return self.op(op_type, x, axes=wrapped, keepdims=int(keepdims)) if wrapped else x


def _keeps_weights_quantised(op_type: str, x: ir.Value | None, result: tuple[DType, Dims]) -> bool:
    """An Expand that only adds an axis stops 8-bit weights from being folded into floats."""
    element, shape = result
    return op_type == "Expand" and x is not None and element in (I8, U8) and shape == (1, *dims(x))


def wrap_axis(axis: int, of_rank: int) -> int:
    if not -of_rank <= axis < of_rank:
        raise Refusal(f"axis {axis} is outside a tensor of rank {of_rank}")
    return int(axis) % of_rank


def _shared_dtype(peers: Sequence[Operand]) -> DType:
    for peer in peers:
        if isinstance(peer, ir.Value):
            return dtype(peer)
        if isinstance(peer, np.ndarray | np.generic):
            return peer.dtype
    raise TypeError("a number needs a typed operand beside it")


def _attribute(name: str, value: Any, declared: Any) -> ir.Attr:
    """The record decides the type, because PopART reads an int given for a float as 0."""
    kind = type(declared[0]) if isinstance(declared, tuple) else declared
    if kind is ir.Graph:
        return ir.AttrGraph(name, value)
    if kind is list:
        return ir.AttrInt64s(name, [int(item) for item in value])
    if kind is float:
        return ir.AttrFloat32(name, float(value))
    return ir.AttrString(name, value) if kind is str else ir.AttrInt64(name, int(value))
