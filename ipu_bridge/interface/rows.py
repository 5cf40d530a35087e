"""Split and join tensors by micro-batch and by row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from ipu_bridge.base.dtypes import Array, Dims
from ipu_bridge.base.tensors import IArray
from ipu_bridge.errors import InputError
from ipu_bridge.interface.signature import TensorSpec
from ipu_bridge.interface.staging import Staged, overlapped

# One step of a loaded graph: its micro-batches are joined along axis 0, both ways.
Step = Callable[[Sequence[IArray]], list[Array]]
_WORTH_A_THREAD = 2**20  # bytes converted in a step; fewer take less time than handing them over


def joined_shape(shape: Dims, count: int) -> Dims:
    """The shape of `count` micro-batches joined along axis 0, which scalars gain."""
    if count == 1:
        return shape
    return (count * shape[0], *shape[1:]) if shape else (count,)


def micro_batches(
    inputs: Sequence[IArray], shapes: Sequence[Dims], count: int
) -> list[list[Array]]:
    """The inputs of each micro-batch of a step, as views."""
    stacks = [x.numpy().reshape(count, *shape) for x, shape in zip(inputs, shapes, strict=True)]
    return [[stack[index, ...] for stack in stacks] for index in range(count)]


def joined(results: Sequence[Sequence[Array]]) -> list[Array]:
    """The results of a step, from those of each micro-batch."""
    return [np.concatenate(list(map(np.atleast_1d, parts))) for parts in zip(*results, strict=True)]


def in_steps(step: Step, step_rows: int, inputs: Sequence[IArray]) -> list[Array]:
    """Run any number of rows. Padding repeats the last row, since zeros need not be valid input."""
    rows = inputs[0].dim(0)
    if not rows:
        raise InputError("The inputs have no rows.")
    staged, results = Staged.of(step), list[Array]()

    def prepare(start: int) -> Sequence[IArray]:
        taken = (
            slice(start, start + step_rows)
            if start + step_rows <= rows
            else np.minimum(np.arange(start, start + step_rows), rows - 1)
        )
        return staged.prepare([IArray(x.numpy()[taken]) for x in inputs])

    def finish(start: int, outputs: list[Array]) -> None:
        parts = staged.finish(outputs)
        if not results:
            results.extend(np.empty((rows, *part.shape[1:]), part.dtype) for part in parts)
        for result, part in zip(results, parts, strict=True):
            result[start : start + step_rows] = part[: rows - start]

    starts = range(0, rows, step_rows)
    if len(starts) > 1 and staged.converted_bytes >= _WORTH_A_THREAD:
        overlapped(starts, prepare, staged.run, finish)
    else:
        for start in starts:
            finish(start, staged.run(prepare(start)))
    return results


def batch_axis(spec: TensorSpec) -> int | None:
    """Where an output has its rows. One that has none gives its rank, which is no axis."""
    return spec.batch_axis if spec.batch_axis < len(spec.shape or ()) else None


def in_steps_along(
    step: Step, step_rows: int, count: int, outputs: Sequence[TensorSpec], inputs: Sequence[IArray]
) -> list[Array]:
    """As `in_steps`, for `count` micro-batches whose results have rows on any axis, or none."""
    axes = list(map(batch_axis, outputs))
    results: dict[int, Array] = {}
    staged = Staged.of(step)

    def with_rows_first(given: list[Array]) -> list[Array]:
        parts = []
        for index, (result, axis) in enumerate(zip(staged.finish(given), axes, strict=True)):
            stack = result.reshape(count, *cast(Dims, outputs[index].shape))
            if axis is None:
                results[index] = np.array(stack[0])
            else:
                moved = np.moveaxis(stack, axis + 1, 1)
                parts.append(moved.reshape(count * moved.shape[1], *moved.shape[2:]))
        return parts

    joined_rows = iter(in_steps(replace(staged, finish=with_rows_first), step_rows, inputs))
    for index, axis in enumerate(axes):
        if axis is not None:
            results[index] = np.ascontiguousarray(np.moveaxis(next(joined_rows), 0, axis))
    return [results[index] for index in range(len(axes))]


def resized(array: Array, shape: Dims, target: Dims, count: int, fill: float = 0) -> Array:
    """Pad or cut each of `count` joined micro-batches, from `shape` to `target`, at its ends."""
    if shape == target:
        return array
    result = np.full((count, *target), fill, array.dtype)
    common = (slice(None), *(slice(min(sizes)) for sizes in zip(shape, target, strict=True)))
    result[common] = array.reshape(count, *shape)[common]
    return result.reshape(joined_shape(target, count))


def repeated_to(array: Array, shape: Dims) -> Array:
    """An example cut or repeated along each axis, so that it holds only values that it had."""
    if array.ndim != len(shape) or not array.size:
        return np.resize(array, shape)
    for axis, size in enumerate(shape):
        if size != array.shape[axis]:
            array = array.take(np.arange(size), axis, mode="wrap")
    return array
