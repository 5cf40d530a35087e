"""What a Paddle rule writes standard ONNX with.

Dimensions may be free, so nothing here depends on them. A rule's operands carry the rank, dtype
and dimensions that Paddle declared. A value made inside a rule knows only its dtype.
"""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge import _native
from ipu_bridge.base.dtypes import BOOL, I64, DType
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.builder import wrap_axis
from ipu_bridge.dialect.marks import Origin
from ipu_bridge.dialect.values import constant, dtype, new_constant, onnx_code, rank
from ipu_bridge.errors import Refusal
from ipu_bridge.frontends.paddle.program import Block, Operation, TensorType

OPSET = 20

# Integers that Paddle may hold as a tensor, a list of one-element tensors, or an attribute.
Ints = ir.Value | Sequence[ir.Value | int] | int
Number = ir.Value | float

_RESULT_DTYPES = {
    **dict.fromkeys(
        ["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"], BOOL
    ),
    **dict.fromkeys(["Shape", "Size", "ArgMax", "ArgMin", "NonZero", "NonMaxSuppression"], I64),
}
_TYPED_BY_OPERAND = {"Where": 1, "OneHot": 2, "CastLike": 1}
_TYPED_BY_OPERAND |= {"QuantizeLinear": 2, "DequantizeLinear": 1}


class Emitter(abc.ABC):
    operation: Operation  # the one being converted

    def __init__(self) -> None:
        self.nodes: list[ir.Node] = []
        # Paddle 2 declares a few results with wrong dimensions, and derives later ones from those.
        self.trusts_sizes = True

    @abc.abstractmethod
    def declared(self, result: int = 0) -> TensorType | None:
        """The type that Paddle gives a result of the operation."""

    @abc.abstractmethod
    def declared_operand(self, index: int = 0) -> TensorType | None:
        """The type that Paddle gives an operand. Its sizes tell which axes were meant, no more."""

    @abc.abstractmethod
    def wants(self, result: int) -> bool:
        """Whether the program reads this result."""

    @abc.abstractmethod
    def inline(self, block: Block, arguments: Sequence[ir.Value] = ()) -> list[ir.Value]:
        """Convert one of the operation's blocks, adding to `nodes`, and return its results."""

    def const(self, data: Any, element: DType | None = None) -> ir.Value:
        return new_constant(np.asarray(data, element))

    def op(self, op_type: str, *operands: Any, **attrs: Any) -> ir.Value:
        """One result of an opset-20 operator.

        A Python number takes the dtype of the first tensor (for Where, after the condition). A
        list is int64, an array keeps its dtype, and None is an omitted input or attribute.
        """
        return self.multi(op_type, 1, *operands, **attrs)[0]

    def multi(self, op_type: str, count: int, *operands: Any, **attrs: Any) -> list[ir.Value]:
        peers = (
            o
            for o in operands[op_type == "Where" :]
            if isinstance(o, ir.Value | np.ndarray | np.generic)
        )
        shared = next((dtype(o) if isinstance(o, ir.Value) else o.dtype for o in peers), None)
        inputs = [self._as_value(operand, shared) for operand in operands]
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes = ir.convenience.convert_attributes(attrs)
        node = ir.Node("", op_type, inputs, attributes, num_outputs=count, name=self.operation.name)
        marks.ORIGINS.set(node, (Origin(self.operation.name, self.operation.type),))
        for index, value in enumerate(node.outputs):
            value.dtype = _result_dtype(op_type, index, inputs, attrs)
            marks.SCRATCH.set(value, True)  # until it gets one of Paddle's names
        self.nodes.append(node)
        return list(node.outputs)

    def _as_value(self, operand: Any, shared: DType | None) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        if isinstance(operand, np.ndarray | np.generic):
            return self.const(operand)
        return self.const(operand, I64 if isinstance(operand, list | tuple | range) else shared)

    def cast(self, x: ir.Value, element: DType) -> ir.Value:
        if dtype(x) == element:
            return x
        if (data := constant(x)) is not None and not x.name:
            return self.const(data.astype(element))
        result = self.op("Cast", x, to=onnx_code(element))
        result.shape = x.shape
        return result

    def transpose(self, x: ir.Value, perm: Sequence[int]) -> ir.Value:
        order = [axis % len(perm) for axis in perm]
        if order == sorted(order):
            return x
        result = self.op("Transpose", x, perm=order)
        if x.shape is not None:
            result.shape = ir.Shape([x.shape[axis] for axis in order])
        return result

    def reshape(self, x: ir.Value, shape: Ints) -> ir.Value:
        """A 0 copies the input's dimension, and -1 takes what is left."""
        return self.op("Reshape", x, self.vector(shape))

    def unsqueeze(self, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        return self.op("Unsqueeze", x, list(axes)) if axes else x

    def size(self, x: ir.Value, axis: int) -> ir.Value:
        """One dimension as an int64 tensor of shape [1]; a constant if it is declared."""
        if x.shape is not None and isinstance(x.shape[wrap_axis(axis, rank(x))], int):
            return self.const([x.shape[axis]], I64)
        return self.op("Shape", x, start=axis, end=axis + 1 or None)

    def sizes(self, x: ir.Value) -> list[ir.Value]:
        """`size` for each axis of an operand."""
        return [self.size(x, axis) for axis in range(rank(x))]

    def range(self, count: Number) -> ir.Value:
        return self.op("Range", np.int64(0), self.scalar(count, I64), np.int64(1))

    def result_count(self) -> int:
        """The length of the list that is the operation's first result."""
        return len(self.operation.outputs[0] or ())

    def with_declared_rank(self, y: ir.Value) -> ir.Value:
        """Before release 2.5 Paddle had no rank 0, and gave the shape [1] instead."""
        declared = self.declared()
        return self.reshape(y, [1]) if declared and declared.shape == (1,) else y

    def known(self, given: Ints) -> list[int] | None:
        """The integers, if they are all constants."""
        if isinstance(given, ir.Value):
            data = constant(given)
            return None if data is None else [int(item) for item in data.ravel()]
        if not isinstance(given, Sequence):
            return [int(given)]
        parts = [self.known(part) for part in given]
        return None if None in parts else [item for part in parts for item in part or ()]

    def ints(self, given: Ints, what: str) -> list[int]:
        """Integers that must be constants; `what` names them in the error."""
        if (found := self.known(given)) is None:
            raise Refusal(f"its {what} is computed at run time", f"Give the {what} as a number.")
        return found

    def vector(self, given: Ints) -> ir.Value:
        """The integers as one int64 tensor of rank 1, constant where they are."""
        if (found := self.known(given)) is not None:
            return self.const(found, I64)
        if isinstance(given, ir.Value):
            flat = given.shape is not None and len(given.shape) == 1
            return self.cast(given if flat else self.op("Reshape", given, [-1]), I64)
        parts = [self.vector(part) for part in given]  # type: ignore[union-attr]
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)

    def items(self, given: Ints, count: int) -> list[ir.Value | int]:
        """The `count` integers one by one, so that a computed one does not hide the constants."""
        if (found := self.known(given)) is not None:
            return list(found)
        if isinstance(given, ir.Value):
            given = marks.STACKED.get(given) or given
        if isinstance(given, Sequence) and len(given) == count:
            return [
                known[0] if (known := self.known(part)) else self.vector(part) for part in given
            ]
        return [self.op("Gather", self.vector(given), [index]) for index in range(count)]

    def scalar(self, given: Number, element: DType) -> ir.Value:
        """A number or one-element tensor as a tensor of rank 0, constant where it is."""
        if not isinstance(given, ir.Value):
            return self.const(np.asarray(given).astype(element))
        if (data := constant(given)) is not None:
            if data.size != 1:
                raise Refusal(f"it has {data.size} elements where it needs one number")
            return self.const(data.reshape(()).astype(element))
        return self.cast(self.op("Reshape", given, []), element)

    def number(self, given: Number, what: str) -> Any:
        """A number that must be a constant."""
        if not isinstance(given, ir.Value):
            return given
        if (data := constant(given)) is None:
            raise Refusal(f"its {what} is computed at run time", f"Give the {what} as a number.")
        if data.size != 1:
            raise Refusal(f"its {what} has {data.size} elements instead of one")
        return data.item()


def paddle_dtype(given: str | int | None, otherwise: DType | None = None) -> DType:
    """From PIR's name or a legacy code. None and -1 mean `otherwise`."""
    if given is None or given == -1:
        if otherwise is None:
            raise Refusal("it names no dtype")
        return otherwise
    try:
        name = given if isinstance(given, str) else _native.convert_dtype(given, "paddle", "numpy")
        return np.dtype(name)
    except (TypeError, ValueError, SyntaxError):
        raise Refusal(f"its dtype {given!r} is not supported") from None


def _result_dtype(
    op_type: str, index: int, inputs: Sequence[ir.Value | None], attrs: dict[str, Any]
) -> ir.DataType:
    if op_type in _RESULT_DTYPES or (op_type in ("TopK", "MaxPool") and index):
        return ir.DataType.from_numpy(_RESULT_DTYPES.get(op_type, I64))
    if op_type == "Cast":
        return ir.DataType(attrs["to"])
    position = _TYPED_BY_OPERAND.get(op_type, 0)
    operand = inputs[position] if position < len(inputs) else None
    return operand.dtype if operand is not None and operand.dtype else ir.DataType.FLOAT
