"""How the tensors of a call map to micro-batches of the one compiled shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ipu_bridge._native import IArray
from ipu_bridge.dialect.rewrite import problem
from ipu_bridge.dialect.rows import node_that_mixes_rows
from ipu_bridge.dialect.values import Array, Dims
from ipu_bridge.errors import CompileError, InputError, Problem
from ipu_bridge.executable.executable import Executable
from ipu_bridge.executable.signature import Shapes, TensorSpec
from ipu_bridge.options import Options

Run = Callable[[Sequence[IArray]], list[Array]]


def joined_shape(shape: Dims, count: int) -> Dims:
    """Of `count` micro-batches along axis 0, which scalars gain."""
    return shape if count == 1 else (count * (shape or (1,))[0], *shape[1:])


def call_spec(spec: TensorSpec, options: Options) -> TensorSpec:
    """What a call takes or gives, from what one micro-batch does."""
    if spec.shape is None or (options.micro_batches == 1 and not options.batch_size):
        return spec
    rows = (spec.shape or (1,))[0]
    known = isinstance(rows, int) and not options.batch_size
    return replace(
        spec, shape=(int(rows or 0) * options.micro_batches if known else None, *spec.shape[1:])
    )


def micro_batch_shapes(specs: Sequence[TensorSpec], shapes: Shapes, options: Options) -> Shapes:
    count, found = options.micro_batches, []
    for spec, shape in zip(specs, shapes, strict=True):
        joined = f" A call takes {count} micro-batches, joined along axis 0." * (
            count > 1 and not options.batch_size
        )
        if fault := call_spec(spec, options).mismatch(shape):
            raise InputError(f"The input {spec.name!r} {fault}.{joined}")
        if options.batch_size:
            if shape[:1] != shapes[0][:1] or not shape:
                raise InputError(f"With batch_size, all inputs need as many rows; got {shapes}.")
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


def require_separate_rows(executable: Executable, batch: int) -> None:
    """Splitting and padding are right only if each row of the outputs comes from its own inputs."""
    way_out = "Compile without batch_size, or end the model earlier with outputs=."
    for spec in executable.signature.outputs:
        if (spec.shape or ())[:1] != (batch,):
            cause = f"its shape {spec.shape} does not have the batch of {batch} as its first axis"
            raise CompileError([Problem(spec.name, "output", cause, way_out)])
    if node := node_that_mixes_rows(executable.model.graph, batch):
        cause = "it mixes the rows of a batch, so splitting or padding one would change the results"
        raise CompileError([problem(node, cause, way_out)])
