"""Run the segments of a variant in turn, passing tensors between them by name."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from ipu_bridge.base.dtypes import Array, Dims
from ipu_bridge.base.tensors import IArray
from ipu_bridge.errors import StoppedOnData
from ipu_bridge.executable.executable import RowSegment, Segment, Variant
from ipu_bridge.interface.batching import Batching
from ipu_bridge.interface.rows import Step, joined_shape

SegmentStep = Callable[[Sequence[Any]], list[Any]]


def chained(variant: Variant, steps: Sequence[SegmentStep]) -> Step:
    """`steps` has a function for each segment."""
    inputs = [spec.name for spec in variant.signature.inputs]
    outputs = [spec.name for spec in variant.signature.outputs]

    def run(tensors: Sequence[IArray]) -> list[Array]:
        values: dict[str, Any] = {name: x.numpy() for name, x in zip(inputs, tensors, strict=True)}
        for segment, step in zip(variant.segments, steps, strict=True):
            given = [values[spec.name] for spec in segment.ports.inputs]
            results = step(_for_device(segment, given) if isinstance(segment, Segment) else given)
            values.update(zip((spec.name for spec in segment.ports.outputs), results, strict=True))
        return [np.array(values[name]) if name in inputs else values[name] for name in outputs]

    return run


def by_rows(segment: RowSegment, steps: Sequence[Step]) -> SegmentStep:
    """Run rows in the smallest bucket that holds them, or else in several steps of the largest."""
    sizes = [variant.signature.input_shapes[0][0] for variant in segment.variants]

    def run(arrays: Sequence[Array]) -> list[Array]:
        (x,) = arrays
        index = min(bisect.bisect_left(sizes, len(x)), len(sizes) - 1)
        signature = segment.variants[index].signature
        if not len(x):
            empty = (spec.with_size(spec.batch_axis, 0) for spec in signature.outputs)
            return [np.empty(cast(Dims, spec.shape), spec.dtype) for spec in empty]
        batching = Batching(signature.inputs, batch_size=sizes[index])
        return batching.adapted(steps[index], (x.shape,), signature.outputs, ())([IArray(x)])

    return run


def _for_device(segment: Segment, arrays: Sequence[Array]) -> list[IArray]:
    """The host's operators were only inferred to give static shapes, so they are held to it."""
    ports = segment.ports
    for spec, shape, array in zip(ports.inputs, ports.input_shapes, arrays, strict=True):
        if array.shape != joined_shape(shape, segment.micro_batches):
            raise StoppedOnData(
                f"The host gave {spec.name!r} the shape {array.shape}, but the device was compiled "
                f"for {shape}. End the model there with outputs=."
            )
    return list(map(IArray, arrays))
