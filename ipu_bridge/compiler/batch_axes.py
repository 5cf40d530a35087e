"""Check that a model's rows can be split and padded, and find where its outputs have them.

That is right only if each row of an output comes from its own row of the inputs, whatever its place
and however many there are. A proof decides most models, and a trial with numbers the rest.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import Array, Dims
from ipu_bridge.compiler.probing import specialized
from ipu_bridge.compiler.request import Request
from ipu_bridge.compiler.row_trial import Run, holds_rows, try_rows
from ipu_bridge.dialect.operators import MOVEMENT, OPERATORS
from ipu_bridge.dialect.rewrite import problem
from ipu_bridge.dialect.rows import RowProof, are_equal
from ipu_bridge.dialect.shapes import with_axis
from ipu_bridge.dialect.values import constant, dims, rank
from ipu_bridge.errors import CompileError, Problem
from ipu_bridge.frontends.source import Source
from ipu_bridge.interface.signature import TensorSpec

_WAY_OUT = "Compile without batch_size, or end the model earlier with outputs=."
_MIXES = "mixes the rows of a batch, or depends on their place or number"
_SO_WHAT = "so splitting or padding a batch would change the results"
# Odd, so that the parity changes, and enough to show what begins only after the first few rows.
_MORE_ROWS = 9
# Source operators that neither read a size nor hold one, so they lower alike for any batch.
_BLIND_TO_SIZES = (OPERATORS.keys() - MOVEMENT - {"Resize"}) | {
    *("Concat", "Constant", "Flatten", "Gather", "Identity", "Transpose", "Unsqueeze"),
    *("HardSwish", "LayerNormalization", "PRelu", "Sum"),
}


def with_batch_axes(
    source: Source,
    request: Request,
    shapes: Mapping[str, Dims],
    lowered: ir.Graph,
    outputs: Sequence[TensorSpec],
) -> tuple[TensorSpec, ...]:
    """The outputs with their batch axes. One without rows has its rank, which is no axis."""
    rows = request.options.batch_size or 1
    filled = [spec for spec in outputs if not spec.is_empty]
    axes = _by_proof_alone(source, shapes, lowered, rows)
    if axes is None:
        graphs = _graphs_by_rows(source, request, shapes, rows)
        question = _Question(graphs, rows, request, source.has_weights)
        axes = [question.batch_axis(index, spec.name) for index, spec in enumerate(filled)]
    found = dict(zip(filled, axes, strict=True))

    def axis_of(spec: TensorSpec) -> int:
        shape = spec.shape or ()
        axis = found.get(spec, shape.index(rows) if rows in shape else None)
        return len(shape) if axis is None else axis

    return tuple(replace(spec, batch_axis=axis_of(spec)) for spec in outputs)


def _by_proof_alone(
    source: Source, shapes: Mapping[str, Dims], lowered: ir.Graph, rows: int
) -> list[int | None] | None:
    """The batch axes, if the source cannot know its number of rows and the proof goes through."""
    if rows == 1 or source.example_shapes is not None:
        return None
    if any(node.op_type not in _BLIND_TO_SIZES for node in source.graph(shapes).graph):
        return None
    proof = RowProof(lowered, rows)
    axes = list(map(proof.axis, lowered.outputs))
    pairs = zip(lowered.outputs, axes, strict=True)
    return axes if all(a is not None and dims(y)[a] == rows for y, a in pairs) else None


def _graphs_by_rows(
    source: Source, request: Request, shapes: Mapping[str, Dims], rows: int
) -> dict[int, ir.Graph]:
    """The model for its batch and, if it takes another number of rows, for one such."""
    graphs: dict[int, ir.Graph] = {}
    for count in dict.fromkeys((rows, rows + _MORE_ROWS, rows + 1, 2 * rows, max(rows - 1, 1))):
        resized = {name: (count, *shape[1:]) for name, shape in shapes.items()}
        if not any(request.declared[name].mismatch(shape) for name, shape in resized.items()):
            graph = specialized(source, request, resized, request.options.outputs)
            if graph is not None:
                graphs[count] = graph
        if len(graphs) == 2:
            break
    return graphs


class _Question:
    """Whether one model keeps its rows apart. A trial is run only if it is needed."""

    def __init__(
        self, graphs: Mapping[int, ir.Graph], rows: int, request: Request, has_weights: bool
    ) -> None:
        self._has_weights = has_weights
        self._graphs, self._rows, self._examples = graphs, rows, request.examples
        if len({len(graph.outputs) for graph in graphs.values()}) > 1:
            cause = "which of them are empty depends on the number of rows"
            raise CompileError([Problem("outputs", "output", cause, _WAY_OUT)])
        proved = rows if rows > 1 else max(graphs)
        self._other = next((count for count in graphs if count != proved), None)
        self._proof = RowProof(graphs[proved], proved, resume=True) if proved > 1 else None
        if self._proof and self._proof.assumed and not self._assumptions_hold(self._proof):
            self._proof = RowProof(graphs[proved], proved)

    def _assumptions_hold(self, proof: RowProof) -> bool:
        """Try the part of the model that the proof skipped, which is often only a mask."""
        wanted = {proof.rows: list(proof.assumed)}
        if self._other:
            for output, y in enumerate(proof.graph.outputs):
                if y in proof.strides:
                    proof.difference_from(self._graphs[self._other], self._other, output)
            wanted[self._other] = list(filter(None, proof.assumed.values()))
            sizes = [[math.prod(dims(v)) / rows for v in own] for rows, own in wanted.items()]
            if sizes[0] != sizes[1]:
                return False
        trials = try_rows(self._graphs, wanted, self._examples)
        return bool(trials) and all(holds_rows(trials, i, 0) for i in range(len(proof.assumed)))

    @functools.cached_property
    def _trials(self) -> list[list[Run]]:
        wanted = {rows: graph.outputs for rows, graph in self._graphs.items()}
        return try_rows(self._graphs, wanted, self._examples)

    def batch_axis(self, output: int, name: str) -> int | None:
        """None for an output that has no rows."""
        proof, candidates = self._proof, self._candidates(output)
        y = (proof.graph if proof else self._graphs[1]).outputs[output]
        doubt = proof.doubts.get(y) if proof else None
        if doubt and doubt.mixes:
            raise CompileError([problem(doubt.node, f"it {_MIXES}, {_SO_WHAT}", _WAY_OUT)])
        if not candidates or (candidates == [None] and proof and y in proof.strides):
            shape = dims(self._graphs[self._rows].outputs[output])
            cause = f"its shape {shape} has no one axis that is the batch of {self._rows}"
            raise CompileError([Problem(name, "output", cause, _WAY_OUT)])
        if constant(y) is not None:
            for axis in candidates:
                if self._is_constant_along(output, axis):
                    return axis
            raise CompileError([Problem(name, "output", f"it {_MIXES}, {_SO_WHAT}", _WAY_OUT)])
        if proof is None:  # the model takes one row and no more, so each row is a call of its own
            if len(candidates) > 1 and 0 not in candidates:
                cause = f"its shape {dims(y)} has no one axis that is the batch of 1"
                raise CompileError([Problem(name, "output", cause, _WAY_OUT)])
            return candidates[0]
        suspect = doubt.node if doubt else y.producer()
        if (axis := proof.axis(y)) is not None and axis in candidates:
            # Absent weights can be neither compared nor tried, and their plan is never run.
            if self._other is None or not self._has_weights:
                return axis
            suspect = proof.difference_from(self._graphs[self._other], self._other, output)
            if suspect is None:
                return axis
        return self._by_trial(output, name, candidates, suspect)

    def _candidates(self, output: int) -> list[int | None]:
        """The axes whose size is the number of rows, and None if the output may have no rows."""
        values = {rows: graph.outputs[output] for rows, graph in self._graphs.items()}
        y = values[self._rows]
        found: list[int | None] = [
            axis
            for axis in range(rank(y))
            if all(dims(v) == with_axis(dims(y), axis, rows) for rows, v in values.items())
        ]
        is_fixed = len(set(map(dims, values.values()))) == 1
        if is_fixed and (len(values) > 1 or constant(y) is not None):
            found.append(None)
        return found

    def _is_constant_along(self, output: int, axis: int | None) -> bool:
        """Whether every row, or for None the whole output, is the same for any number of rows."""
        parts: list[Array] = []
        for graph in self._graphs.values():
            if (data := constant(graph.outputs[output])) is None:
                return False
            parts += [data] if axis is None else map(np.asarray, np.moveaxis(data, axis, 0))
        return all(are_equal(parts[0], part) for part in parts)

    def _by_trial(
        self, output: int, name: str, candidates: Sequence[int | None], suspect: ir.Node | None
    ) -> int | None:
        for axis in candidates if self._trials else ():
            if holds_rows(self._trials, output, axis):
                return axis
        cause = f"the rows cannot be followed past it, and in a trial {name!r} {_MIXES}, {_SO_WHAT}"
        way_out = _WAY_OUT
        if not self._trials:
            cause = (
                "the rows cannot be followed past it, and no valid inputs were found for a trial"
            )
            way_out = "Give example_inputs, or compile without batch_size."
        if suspect is None:
            raise CompileError([Problem(name, "output", cause, way_out)])
        raise CompileError([problem(suspect, cause, way_out)])
