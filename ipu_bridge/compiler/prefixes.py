"""Check that cutting an output back leaves its real elements, and not the padding."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import Array
from ipu_bridge.compiler.request import Request
from ipu_bridge.compiler.samples import agree, draws, results_of
from ipu_bridge.dialect.positions import follow_positions
from ipu_bridge.dialect.rewrite import problem
from ipu_bridge.dialect.values import dims, operands
from ipu_bridge.errors import CompileError, Problem
from ipu_bridge.executable.executable import Variant
from ipu_bridge.interface.buckets import Cut
from ipu_bridge.interface.rows import resized
from ipu_bridge.interface.signature import Shapes

_WAY_OUT = "End the model before it with outputs=, or compile without buckets."

# Gives the source's graph for these shapes with one output, or None if it cannot take them.
GraphFor = Callable[[Shapes, str], ir.Graph | None]


def require_real_prefixes(request: Request, variant: Variant, graph_for: GraphFor) -> None:
    """Outputs that seem to keep padding, or that no input reaches, are tried with numbers."""
    batching, graph = request.batching, variant.device_segments[0].model.graph
    specs, shapes = variant.signature.inputs, variant.signature.input_shapes
    inputs = [index for index, spec in enumerate(specs) if not spec.is_empty]
    outputs = [index for index, spec in enumerate(variant.signature.outputs) if not spec.is_empty]
    computed = _computed_values(graph)
    for index, dimension in enumerate(batching.dimensions):
        sizes = batching.sizes_in(shapes)
        bucket = sizes[index]
        shortest = max((size for size in dimension.sizes if size < bucket), default=0) + 1
        lengths = np.arange(shortest, bucket)
        axes = {
            value: own
            for position, value in zip(inputs, graph.inputs, strict=False)
            if (own := [axis for where, axis in dimension.axes if where == position])
        }
        labels = follow_positions(graph, axes)
        for output, y in zip(outputs, graph.outputs, strict=False):
            cuts = [cut for cut in variant.cuts if (cut.output, cut.dimension) == (output, index)]
            suspects = lengths if y not in computed else lengths[:0]
            if cuts and y in labels:
                suspects = lengths[_keeps_padding(labels[y], cuts, lengths)]
            name = variant.signature.outputs[output].name
            tried = suspects[[0, len(suspects) // 2, -1]] if suspects.size else suspects
            for length in np.unique(tried)[::-1]:
                short = batching.with_sizes(
                    shapes, [*sizes[:index], int(length), *sizes[index + 1 :]]
                )
                exact = graph_for(short, name)
                if exact is None or _is_the_same_padded(request, exact, graph_for(shapes, name)):
                    continue
                where = f"for {length} along {dimension} in the bucket of {bucket}"
                if y not in computed:
                    cause = f"it is computed from sizes, so {where} it would be the bucket's"
                    raise CompileError([Problem(name, "output", cause, _WAY_OUT)])
                cause = f"it puts padding before real elements of {name!r}, which {where} "
                cause += "cannot be cut off"
                raise CompileError([problem(_culprit(y, labels), cause, _WAY_OUT)])


def _computed_values(graph: ir.Graph) -> set[ir.Value]:
    computed = set(graph.inputs)
    for node in graph:
        if not computed.isdisjoint(operands(node)):
            computed.update(node.outputs)
    return computed


def _keeps_padding(labels: Array, cuts: Sequence[Cut], lengths: Array) -> Array:
    """For each length of the input, whether what is kept has a position beyond it."""
    kept = {cut.axis: np.array([cut.rule.size_at(n) for n in lengths], int) for cut in cuts}
    labels = labels.max(tuple(set(range(labels.ndim)) - kept.keys()), keepdims=True)
    for axis in kept:
        labels = np.maximum.accumulate(labels, axis)
    corner = tuple(np.clip(kept.get(a, 1) - 1, 0, n - 1) for a, n in enumerate(labels.shape))
    return (labels[corner] >= lengths) & np.all([size > 0 for size in kept.values()], axis=0)


def _is_the_same_padded(request: Request, exact: ir.Graph, bucket: ir.Graph | None) -> bool:
    if bucket is None or len(bucket.outputs) != len(exact.outputs):
        return not exact.outputs
    outcomes = []
    for inputs in draws(exact, list(map(dims, exact.inputs)), request.examples):
        padded = [
            resized(x, x.shape, dims(v), 1, request.batching.pad_values.get(v.name or "", 0))
            for x, v in zip(inputs, bucket.inputs, strict=True)
        ]
        expected = results_of(exact, inputs, exact.outputs)
        got = results_of(bucket, padded, bucket.outputs)
        if expected and got:
            kept = resized(got[0], got[0].shape, expected[0].shape, 1)
            outcomes.append(agree(expected[0], kept))
    return bool(outcomes) and all(outcomes)


def _culprit(y: ir.Value, labels: Mapping[ir.Value, Array]) -> ir.Node:
    """The node that put the positions out of order, or else the one that gives the output."""

    def is_out_of_order(value: ir.Value) -> bool:
        own = labels.get(value, np.zeros(()))
        return any((np.diff(own, axis=axis) < 0).any() for axis in range(own.ndim))

    node = y.producer()
    assert node is not None
    while earlier := next(filter(is_out_of_order, operands(node)), None):
        node = earlier.producer()
        assert node is not None
    return node
