"""Weights that have a dtype and a shape but no data, which is enough to plan a model.

Passes recognise tied and transposed weights by where they lie in memory. So an absent weight
remembers where it would lie, and an operator on it gives the place that NumPy would give.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import onnx_ir as ir

from ipu_bridge.base.dtypes import Array, Dims, DType
from ipu_bridge.errors import OptionError

USE_PLAN = "ipu_bridge.plan and `ipu-bridge report` estimate a model without its weights."


class Layout(NamedTuple):
    """Where a constant lies. Two of one dtype and shape with equal layouts are the same."""

    storage: Hashable  # None for the host's memory
    offset: int  # in bytes, as are the strides
    strides: tuple[int, ...]

    @classmethod
    def of(cls, data: Array) -> Layout:
        return cls(None, int(data.ctypes.data), data.strides)


class AbsentTensor(ir.LazyTensor):
    """Reading it is an error, so it can be neither run nor saved."""

    def __init__(self, element: DType, shape: Sequence[int], layout: Layout | None = None) -> None:
        kind = ir.DataType.from_numpy(element)
        super().__init__(_refuse_to_read, kind, ir.Shape(shape, frozen=True))
        self.layout = layout or Layout(object(), 0, dense_strides(element, shape))

    def copy(self) -> AbsentTensor:
        """The same weight, which can be given another name."""
        return AbsentTensor(self.dtype.numpy(), self.shape.numpy(), self.layout)

    def as_type(self, element: DType) -> AbsentTensor:
        """A converted copy, whose axes lie in the same order."""
        shape = self.shape.numpy()
        return AbsentTensor(element, shape, _new_layout(element, shape, self.layout.strides))


def _refuse_to_read() -> NoReturn:
    raise OptionError("This needs the values of the model's weights, which are absent.")


def dense_strides(element: DType, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(element.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def fold(
    op_type: str,
    inputs: Sequence[AbsentTensor | Array | None],
    attrs: Mapping[str, Any],
    results: Sequence[tuple[DType, Dims]],
    keeps_order: bool,
) -> list[AbsentTensor]:
    """The results of an operator on constants, of which at least one is absent.

    With `keeps_order`, the result's axes lie in the order of its largest absent operand's.
    """
    x, *others = inputs
    views = _views(op_type, x, others, attrs, results) if isinstance(x, AbsentTensor) else None
    if views is not None:
        return [AbsentTensor(*result, view) for result, view in zip(results, views, strict=True)]
    largest = max((x for x in inputs if isinstance(x, AbsentTensor)), key=lambda x: x.size)
    strides = largest.layout.strides if keeps_order else ()
    return [AbsentTensor(*result, _new_layout(*result, strides)) for result in results]


def _new_layout(element: DType, shape: Dims, like: Sequence[int]) -> Layout:
    """Memory of its own, with its axes in the order of the strides `like` if they fit."""
    order = list(range(len(shape)))
    if len(like) == len(shape) and all(like):
        order.sort(key=lambda axis: -like[axis])
    strides = dense_strides(element, [shape[axis] for axis in order])
    return Layout(object(), 0, tuple(strides[order.index(axis)] for axis in range(len(shape))))


def _moving(numbers: Sequence[int], shape: Dims) -> list[int]:
    """Those of the numbers, one for each axis, whose axes are longer than one."""
    return [number for number, size in zip(numbers, shape, strict=True) if size != 1]


def _views(
    op_type: str,
    x: AbsentTensor,
    others: Sequence[Any],
    attrs: Mapping[str, Any],
    results: Sequence[tuple[DType, Dims]],
) -> list[Layout] | None:
    """The layouts of results that share the memory of `x`, or None if they do not."""
    place, before, (element, after) = x.layout, x.shape.numpy(), results[0]
    strides, dense = place.strides, dense_strides(element, before)
    match op_type:
        case "Identity" | "Detach":
            return [place]
        case "Transpose":
            return [place._replace(strides=tuple(strides[axis] for axis in attrs["perm"]))]
        case "Reshape" if _moving(strides, before) == _moving(dense, before):
            return [place._replace(strides=dense_strides(element, after))]
        case "Reshape" if _moving(before, before) == _moving(after, after):
            kept = iter(_moving(strides, before))
            return [place._replace(strides=tuple(0 if n == 1 else next(kept) for n in after))]
        case "Expand":
            own = (0 if n == 1 else stride for stride, n in zip(strides, before, strict=True))
            return [place._replace(strides=(0,) * (len(after) - len(before)) + tuple(own))]
        case "Slice":
            starts, _, axes = (numbers.tolist() for numbers in others)
            skipped = sum(n * strides[axis] for n, axis in zip(starts, axes, strict=True))
            return [place._replace(offset=place.offset + skipped)]
        case "Split":
            edges = itertools.accumulate(attrs["split"][:-1], initial=0)
            step = strides[attrs["axis"]]
            return [place._replace(offset=place.offset + edge * step) for edge in edges]
    return None
