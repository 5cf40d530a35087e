"""How the tensors of a call map to the shapes that were compiled."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from ipu_bridge.base.dtypes import Array, Dims
from ipu_bridge.base.tensors import IArray
from ipu_bridge.errors import InputError
from ipu_bridge.interface import rows
from ipu_bridge.interface.buckets import SAME_SIZE, Cut, Dimension
from ipu_bridge.interface.rows import Step
from ipu_bridge.interface.signature import Shapes, Signature, TensorSpec


@dataclass(frozen=True)
class Batching:
    """Everything about rows, micro-batches, buckets and padding, for one entry of a model.

    A call's shapes are those of its tensors. They are divided into micro-batches, and then grown
    to their buckets, which gives the shapes of a compiled variant.
    """

    inputs: tuple[TensorSpec, ...]  # of one micro-batch; a bucketed dimension is free
    micro_batches: int = 1  # in one step
    batch_size: int | None = None
    dimensions: tuple[Dimension, ...] = ()
    pad_values: Mapping[str, float] = field(default_factory=dict)
    is_stateful: bool = False  # each row then has its own state, so none is split off or added

    @property
    def step_rows(self) -> int:
        """The rows that fill the device once, or 0 if calls cannot be split and joined by row."""
        return 0 if self.is_stateful else (self.batch_size or 0) * self.micro_batches

    def call_spec(self, spec: TensorSpec, rows_given: int | None = None) -> TensorSpec:
        """What a call takes or gives, from what one micro-batch does."""
        if spec.shape is None or (self.micro_batches == 1 and not self.step_rows):
            return spec
        if self.step_rows and rows.batch_axis(spec) is None:
            return spec
        spec = replace(spec, shape=spec.shape or (1,))
        size = cast(Dims, spec.shape)[spec.batch_axis]
        if self.step_rows or not isinstance(size, int):
            return spec.with_size(spec.batch_axis, rows_given if self.step_rows else None)
        return spec.with_size(spec.batch_axis, size * self.micro_batches)

    def micro_batch_shapes(self, call: Shapes) -> Shapes:
        """The shapes of one micro-batch, before any padding to a bucket."""
        count, found = self.micro_batches, []
        for spec, shape in zip(self.inputs, call, strict=True):
            if fault := self.call_spec(spec).mismatch(shape):
                raise InputError(f"The input {spec.name!r} {fault}.{self._hint(spec, shape)}")
            if self.step_rows:
                if shape[:1] != call[0][:1] or not shape:
                    named = self.named(call)
                    raise InputError(f"With batch_size, all inputs need as many rows; got {named}.")
                shape = (self.step_rows // count, *shape[1:])
            elif count > 1:
                if not shape or shape[0] % count:
                    hint = self._hint(spec, shape)
                    raise InputError(f"The input {spec.name!r} has shape {shape}.{hint}")
                shape = () if spec.shape == () else (shape[0] // count, *shape[1:])
            found.append(shape)
        return tuple(found)

    def shapes_for(self, call: Shapes) -> Shapes:
        """The shapes of the variant that runs this call."""
        shapes = self.micro_batch_shapes(call)
        buckets = (
            dimension.bucket_for(size, self.inputs[dimension.axes[0][0]].name)
            for dimension, size in zip(self.dimensions, self.sizes_in(shapes), strict=True)
        )
        return self.with_sizes(shapes, list(buckets))

    def sizes_in(self, shapes: Shapes) -> list[int]:
        """The size that these shapes give to each bucketed dimension."""
        for dimension in self.dimensions:
            sizes = {(self.inputs[i].name, axis): shapes[i][axis] for i, axis in dimension.axes}
            if len(set(sizes.values())) > 1:
                found = ", ".join(f"{size} in {name!r}" for (name, _), size in sizes.items())
                raise InputError(f"The inputs must agree along {dimension}; got {found}.")
        return [shapes[d.axes[0][0]][d.axes[0][1]] for d in self.dimensions]

    def with_sizes(self, shapes: Shapes, sizes: Sequence[int]) -> Shapes:
        """These shapes, with a size for each bucketed dimension."""
        changed = list(map(list, shapes))
        for dimension, size in zip(self.dimensions, sizes, strict=True):
            for position, axis in dimension.axes:
                changed[position][axis] = size
        return tuple(map(tuple, changed))

    def all_buckets(self, shapes: Shapes) -> list[Shapes]:
        """These shapes at every combination of buckets, the largest last."""
        combinations = itertools.product(*(dimension.sizes for dimension in self.dimensions))
        return [self.with_sizes(shapes, sizes) for sizes in combinations]

    def largest_bucket(self, shapes: Shapes) -> Shapes:
        return self.with_sizes(shapes, [dimension.sizes[-1] for dimension in self.dimensions])

    def known_shapes(self) -> Shapes | None:
        """The shapes of the largest bucket, unless some other dimension is free."""
        if any(spec.shape is None for spec in self.inputs):
            return None
        shapes = self.largest_bucket(cast(Shapes, tuple(spec.shape for spec in self.inputs)))
        return shapes if all(isinstance(n, int) for shape in shapes for n in shape) else None

    def required_shapes(self) -> Shapes:
        """As `known_shapes`, for a command that cannot wait for a call."""
        if (shapes := self.known_shapes()) is None:
            Signature(self.inputs, ()).require_static_inputs()
        return cast(Shapes, shapes)

    def micro_batches_in(self, call: Shapes, shapes: Shapes) -> int:
        """How many micro-batches of these shapes a call is, or 1 if it is no whole number."""
        if list(map(len, call)) != list(map(len, shapes)):
            return 1
        shapes = self.with_sizes(
            shapes, [call[d.axes[0][0]][d.axes[0][1]] for d in self.dimensions]
        )
        multiples = {
            given[0] / one[0] if given and given[1:] == one[1:] and one[0] else 1
            for given, one in zip(call, shapes, strict=True)
        }
        count = multiples.pop() if len(multiples) == 1 else 1
        return int(count) if count % 1 == 0 and count > 1 else 1

    def is_short(self, call: Shapes, shapes: Shapes) -> bool:
        """Whether a call differs from a step of these shapes only by having fewer rows."""
        if list(map(len, call)) != list(map(len, shapes)):
            return False
        pairs = zip(self.largest_bucket(call), self.largest_bucket(shapes), strict=True)
        return all(a and a[1:] == b[1:] and a[0] < b[0] * self.micro_batches for a, b in pairs)

    def padded(self, inputs: Sequence[IArray]) -> list[IArray]:
        """The inputs of a call, each grown to its bucket."""
        if not self.dimensions:
            return list(inputs)
        call = tuple(x.shape() for x in inputs)
        given, targets = self.micro_batch_shapes(call), self.shapes_for(call)
        padded = []
        for spec, x, shape, target in zip(self.inputs, inputs, given, targets, strict=True):
            count, fill = self.micro_batches, self.pad_values.get(spec.name, 0)
            if self.step_rows:  # the rows are split later
                count, shape, target = 1, x.shape(), (x.dim(0), *target[1:])
            padded.append(IArray(rows.resized(x.numpy(), shape, target, count, fill)))
        return padded

    def unpadded_shape(self, call: Shapes, output: int, shape: Dims, cuts: Sequence[Cut]) -> Dims:
        """The part of an output of this shape that does not come from a call's padding."""
        sizes, kept = self.sizes_in(self.micro_batch_shapes(call)), list(shape)
        for cut in cuts:
            if cut.output == output:
                kept[cut.axis] = cut.rule.size_at(sizes[cut.dimension])
        return tuple(kept)

    def adapted(
        self, step: Step, call: Shapes, outputs: Sequence[TensorSpec], cuts: Sequence[Cut]
    ) -> Step:
        """A function that runs calls of these shapes by way of their variant's `step`.

        Where a call is exactly one step, that is `step` itself.
        """
        if self.step_rows and any(rows.batch_axis(spec) != 0 for spec in outputs):
            count = self.micro_batches
            step = functools.partial(rows.in_steps_along, step, self.step_rows, count, outputs)
        elif self.step_rows and call[0][0] != self.step_rows:
            step = functools.partial(rows.in_steps, step, self.step_rows)
        if self.shapes_for(call) == self.micro_batch_shapes(call):
            return step

        def run(inputs: Sequence[IArray]) -> list[Array]:
            results = step(self.padded(inputs))
            for index in {cut.output for cut in cuts}:
                count, shape = self.micro_batches, cast(Dims, outputs[index].shape)
                if self.step_rows:  # the rows are joined already
                    count, shape = 1, results[index].shape
                kept = self.unpadded_shape(call, index, shape, cuts)
                results[index] = rows.resized(results[index], shape, kept, count)
            return results

        return run

    def with_free_buckets(self, signature: Signature, cuts: Sequence[Cut]) -> Signature:
        """The signature as a caller sees it: whatever is padded or cut has no fixed size."""
        inputs, outputs = list(signature.inputs), list(signature.outputs)
        names = []
        for dimension in self.dimensions:
            for position, axis in dimension.axes:
                name = (self.inputs[position].shape or ())[axis]
                inputs[position] = inputs[position].with_size(axis, name)
            names.append(name)
        for cut in cuts:
            name = names[cut.dimension] if cut.rule == SAME_SIZE else None
            outputs[cut.output] = outputs[cut.output].with_size(cut.axis, name)
        return Signature(tuple(inputs), tuple(outputs))

    def named(self, shapes: Shapes) -> dict[str, Dims]:
        return {spec.name: shape for spec, shape in zip(self.inputs, shapes, strict=True)}

    def _hint(self, spec: TensorSpec, shape: Dims) -> str:
        if self.micro_batches > 1 and not self.step_rows:
            return f" A call takes {self.micro_batches} micro-batches, joined along axis 0."
        if not shape or not spec.shape or spec.with_size(0, None).mismatch(shape):
            return ""
        if self.is_stateful:
            return " Each row has its own state, so a call needs exactly that many."
        return " With batch_size (--batch-size), any number of rows will do."
