"""Typed access to the values and nodes of a graph whose shapes are all static."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

import onnx_ir as ir

from ipu_bridge.base.dtypes import Array, Dims, DType
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.absent import AbsentTensor, Layout
from ipu_bridge.dialect.marks import Origin


def dims(value: ir.Value) -> Dims:
    return cast(Dims, cast(ir.Shape, value.shape).dims)


def rank(value: ir.Value) -> int:
    return len(dims(value))


def dtype(value: ir.Value) -> DType:
    return cast(ir.DataType, value.dtype).numpy()


def nbytes(value: ir.Value) -> int:
    return math.prod(dims(value)) * dtype(value).itemsize


def onnx_code(element: DType) -> int:
    return int(ir.DataType.from_numpy(element))


def new_value(element: DType, shape: Sequence[int], name: str | None = None) -> ir.Value:
    kind = ir.TensorType(ir.DataType.from_numpy(element))
    return ir.Value(name=name, type=kind, shape=ir.Shape(shape, frozen=True))


def retype(value: ir.Value, element: DType) -> None:
    value.type = ir.TensorType(ir.DataType.from_numpy(element))


def new_constant(data: Array, name: str | None = None) -> ir.Value:
    """A constant that joins a graph only when lowering ends, so an unused one needs no removal."""
    value = new_value(data.dtype, data.shape, name)
    value.const_value = ir.Tensor(data)
    return value


def new_absent(tensor: AbsentTensor, name: str | None = None) -> ir.Value:
    value = new_value(tensor.dtype.numpy(), tensor.shape.numpy(), name)
    value.const_value = tensor
    return value


def same_constant(value: ir.Value, name: str | None) -> ir.Value:
    """Another value for the same data, or for the same absent weight."""
    if (tensor := absent(value)) is not None:
        return new_absent(tensor.copy(), name)
    return new_constant(cast(Array, stored(value)), name)


def absent(value: ir.Value | None) -> AbsentTensor | None:
    """What is known of a constant that has no data."""
    tensor = None if value is None else value.const_value
    return tensor if isinstance(tensor, AbsentTensor) else None


def is_absent(value: ir.Value | None) -> bool:
    return absent(value) is not None


def is_constant(value: ir.Value | None) -> bool:
    """Whether operators on it fold. An absent weight is a constant, though it has no contents."""
    return value is not None and value.const_value is not None and not is_trainable(value)


def layout(value: ir.Value | None) -> Layout | None:
    """Where a constant lies in memory, or would if it were not absent."""
    if (tensor := absent(value)) is not None:
        return tensor.layout
    return None if (data := constant(value)) is None else Layout.of(data)


def stored(value: ir.Value) -> Array | None:
    """The contents of a constant or of a trainable weight. It may be a strided view."""
    return None if value.const_value is None or is_absent(value) else value.const_value.numpy()


def constant(value: ir.Value | None) -> Array | None:
    """The contents of a constant. A trainable weight is not one, since it changes.

    An absent weight has no contents, so use `is_constant` where they are not read.
    """
    return None if value is None or is_trainable(value) else stored(value)


def scalar(value: ir.Value | None) -> float | None:
    """The number in a constant that has one element."""
    data = constant(value)
    return data.item() if data is not None and data.size == 1 else None


def is_trainable(value: ir.Value) -> bool:
    return marks.TRAINABLE.is_on(value)


def operands(node: ir.Node) -> list[ir.Value]:
    """A node's inputs without the omitted ones."""
    return [value for value in node.inputs if value is not None]


def attributes(node: ir.Node) -> dict[str, Any]:
    """A node's attributes without PopART's annotations, whose names start with `__`."""
    return {name: a.value for name, a in node.attributes.items() if not name.startswith("__")}


def origins(node: ir.Node) -> tuple[Origin, ...]:
    """The source nodes that a lowered node came from, the most specific first."""
    return marks.ORIGINS.get(node) or (Origin(node.name or "", node.op_type),)


def source_origins(node: ir.Node, prefix: str = "") -> tuple[Origin, ...]:
    """The names to report a source node by. The operator that a frontend translated comes first."""
    name = node.name or next((value.name for value in node.outputs if value.name), "")
    return (*(marks.ORIGINS.get(node) or ()), Origin(prefix + name, node.op_type))


def add_origins(node: ir.Node, more: Sequence[Origin]) -> None:
    marks.ORIGINS.set(node, tuple(dict.fromkeys([*(marks.ORIGINS.get(node) or ()), *more])))


def source_names(value: ir.Value) -> list[str]:
    """The source model's tensors that this value holds. Append to the list to add one."""
    return marks.SOURCE_NAMES.setdefault(value, [])


def is_pinned(node: ir.Node) -> bool:
    """Whether the node keeps its dtype in half precision; see `Builder.full_precision`."""
    return marks.PINNED.is_on(node)
