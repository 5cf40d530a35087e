"""How the tensors of a call map to micro-batches of the one compiled shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ipu_bridge._native import IArray
from ipu_bridge.base.dtypes import Array, Dims
from ipu_bridge.base.options import Options
from ipu_bridge.dialect.rewrite import problem
from ipu_bridge.dialect.rows import follow_rows
from ipu_bridge.errors import CompileError, InputError, Problem
from ipu_bridge.executable.executable import Executable
from ipu_bridge.interface.signature import Shapes, TensorSpec

Run = Callable[[Sequence[IArray]], list[Array]]


def joined_shape(shape: Dims, count: int) -> Dims:
    """Of `count` micro-batches along axis 0, which scalars gain."""
    return shape if count == 1 else (count * (shape or (1,))[0], *shape[1:])


def call_spec(spec: TensorSpec, options: Options) -> TensorSpec:
    """What a call takes or gives, from what one micro-batch does."""
    if spec.shape is None or (options.micro_batches == 1 and not options.batch_size):
        return spec
    shape = list(spec.shape or (1,))
    rows = shape[spec.batch_axis]
    known = isinstance(rows, int) and not options.batch_size
    shape[spec.batch_axis] = int(rows or 0) * options.micro_batches if known else None
    return replace(spec, shape=tuple(shape))


def micro_batch_shapes(specs: Sequence[TensorSpec], shapes: Shapes, options: Options) -> Shapes:
    count, found = options.micro_batches, []
    for spec, shape in zip(specs, shapes, strict=True):
        joined = f" A call takes {count} micro-batches, joined along axis 0." * (
            count > 1 and not options.batch_size
        )
        if fault := call_spec(spec, options).mismatch(shape):
            only_rows = shape and spec.shape and spec.shape[1:] == shape[1:]
            hint = " With batch_size (--batch-size), any number of rows will do." * bool(only_rows)
            raise InputError(f"The input {spec.name!r} {fault}.{joined or hint}")
        if options.batch_size:
            if shape[:1] != shapes[0][:1] or not shape:
                named = {s.name: given for s, given in zip(specs, shapes, strict=True)}
                raise InputError(f"With batch_size, all inputs need as many rows; got {named}.")
            shape = (options.batch_size, *shape[1:])
        elif count > 1:
            if not shape or shape[0] % count:
                raise InputError(f"The input {spec.name!r} has shape {shape}.{joined}")
            shape = () if spec.shape == () else (shape[0] // count, *shape[1:])
        found.append(shape)
    return tuple(found)


def one_by_one(
    run: Run, inputs: Sequence[IArray], shapes: Sequence[Dims], count: int
) -> list[Array]:
    """Run `count` micro-batches in turn, and join their results."""
    stacks = [x.numpy().reshape(count, *shape) for x, shape in zip(inputs, shapes, strict=True)]
    results = [run([IArray(stack[index, ...]) for stack in stacks]) for index in range(count)]
    return [np.concatenate(list(map(np.atleast_1d, parts))) for parts in zip(*results, strict=True)]


def in_steps(run: Run, inputs: Sequence[IArray], step_rows: int) -> list[Array]:
    """Any number of rows. The padding repeats the last, since zeros need not be valid input."""
    rows = inputs[0].dim(0)
    results: list[Array] = []
    if rows == step_rows:
        return run(inputs)
    if not rows:
        raise InputError("The inputs have no rows.")
    for start in range(0, rows, step_rows):
        stop = min(start + step_rows, rows)
        taken = (
            slice(start, stop)
            if stop - start == step_rows
            else np.minimum(np.arange(start, start + step_rows), rows - 1)
        )
        parts = run([IArray(x.numpy()[taken]) for x in inputs])
        results = results or [np.empty((rows, *part.shape[1:]), part.dtype) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[start:stop] = part[: stop - start]
    return results


def with_rows_first(result: Array, axis: int, count: int) -> Array:
    """From `count` micro-batches joined along axis 0, which have their rows along `axis`."""
    stack = result.reshape(count, len(result) // count, *result.shape[1:])
    moved = np.moveaxis(stack, axis + 1, 1)
    return moved.reshape(count * moved.shape[1], *moved.shape[2:])


def with_batch_axes(executable: Executable, doubled: Sequence[TensorSpec] = ()) -> Executable:
    """Splitting and padding are right only if each row of the outputs comes from its own inputs.

    A batch of one looks like any axis of one, so `doubled` may give the outputs for two rows.
    """
    graph, batch = executable.model.graph, executable.options.batch_size or 1
    way_out = "Compile without batch_size, or end the model earlier with outputs=."
    mixing, followed = follow_rows(graph, batch)
    values, outputs = iter(graph.outputs), []
    for index, spec in enumerate(executable.signature.outputs):
        axes = [axis for axis, size in enumerate(spec.shape or ()) if size == batch]
        if not spec.is_empty and (value := next(values)) in followed:
            axes = [followed[value]]
        elif doubled:
            shape = doubled[index].shape or ()
            axes = [axis for axis in axes if shape[axis : axis + 1] == (2,)] or axes
        if len(axes) != 1 and 0 not in axes:
            cause = f"its shape {spec.shape} has no one axis that is the batch of {batch}"
            raise CompileError([Problem(spec.name, "output", cause, way_out)])
        outputs.append(replace(spec, batch_axis=axes[0]))
    if mixing:
        cause = (
            "it mixes the rows of a batch or tells them apart by their place, so splitting or "
            "padding one would change the results"
        )
        raise CompileError([problem(mixing, cause, way_out)])
    return replace(executable, signature=replace(executable.signature, outputs=tuple(outputs)))
