"""Make one product of those that read the same rows, as Q, K and V do, or gate and up.

The rows are then sent to the tiles once. The pass follows the choice of precision, so every column
is computed in the dtype that it would have had alone.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection, Iterator, Sequence

import onnx_ir as ir

from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.operators import PRODUCTS
from ipu_bridge.dialect.rewrite import replace_node
from ipu_bridge.dialect.values import (
    attributes,
    dims,
    dtype,
    operands,
    origins,
    same_constant,
    source_names,
)
from ipu_bridge.lowering.passes.fusion.matching import inherit_origins
from ipu_bridge.lowering.passes.savings.readers import Readers

# A larger product gains little, and is harder to place on an IPU.
_MOST_WEIGHTS = 2**23
_MOST_FOLLOWERS = 128  # attention, with its norms, rotation and cache, has far fewer nodes


def join_sibling_products(graph: ir.Graph, split_at: Collection[str]) -> None:
    readers = Readers(graph)
    runs_by_weights: dict[tuple[tuple[ir.Value, bool], ...], list[list[ir.Node]]] = {}
    for run in _runs(graph, split_at):
        if len(run) > 1:
            key = tuple((operands(node)[1], _is_transposed(node)) for node in run)
            runs_by_weights.setdefault(key, []).append(run)
    g = Builder(graph)
    for key, runs in runs_by_weights.items():
        # Layers that share all their weights share the joined one. Any other reader needs a copy.
        if all(readers.of(weight) == len(runs) for weight, _ in key):
            weight = _joined_weight(g, runs[0])
            for run in runs:
                _join(g, run, weight)


def _runs(graph: ir.Graph, split_at: Collection[str]) -> Iterator[list[ir.Node]]:
    """Siblings with no other layer between them, so that no work moves far or to another IPU."""
    run: list[ir.Node] = []
    cuts = set(split_at)
    for node in graph:
        names = {origin.name for origin in origins(node)}.union(*map(source_names, node.outputs))
        is_layer = _is_layer(node)
        if cuts & names or (is_layer and not _extends(run, node)):
            yield run
            run = []
        cuts -= names
        if is_layer and _is_linear_layer(node):
            run.append(node)
    yield run


def _is_linear_layer(node: ir.Node) -> bool:
    x, _, *bias = operands(node)
    columns = dims(node.outputs[0])[-1:]
    is_per_column = all(b.const_value is not None and dims(b) == columns for b in bias)
    return node.op_type == "Gemm" and x.const_value is None and is_per_column


def _extends(run: Sequence[ir.Node], node: ir.Node) -> bool:
    return (
        bool(run)
        and _is_linear_layer(node)
        and node.inputs[0] is run[0].inputs[0]
        and _is_transposed(node) == _is_transposed(run[0])
        and sum(math.prod(dims(operands(n)[1])) for n in (*run, node)) <= _MOST_WEIGHTS
        # Joined results are alive together, which costs little only if they meet anyway.
        and not _followers(node).isdisjoint(_followers(run[0]))
    )


def _followers(product: ir.Node) -> set[ir.Node]:
    """The nodes that its result reaches before another layer."""
    found: set[ir.Node] = set()
    waiting = deque([product])
    while waiting and len(found) < _MOST_FOLLOWERS:
        for node in waiting.popleft().successors():
            if node not in found and not _is_layer(node):
                found.add(node)
                waiting.append(node)
    return found


def _is_layer(node: ir.Node) -> bool:
    return node.op_type in PRODUCTS and operands(node)[1].const_value is not None


def _is_transposed(node: ir.Node) -> bool:
    return bool(attributes(node).get("transB"))


def _joined_weight(g: Builder, run: Sequence[ir.Node]) -> ir.Value:
    weights = [operands(node)[1] for node in run]
    joined = g.concat(weights, 0 if _is_transposed(run[0]) else 1)
    if all(weight.name for weight in weights):
        joined = same_constant(joined, "+".join(str(weight.name) for weight in weights))
    return joined


def _join(g: Builder, run: Sequence[ir.Node], weight: ir.Value) -> None:
    x, widths = operands(run[0])[0], [dims(node.outputs[0])[1] for node in run]
    g.move_before(run[0])
    inherit_origins(g, run)
    bias = None
    if any(len(operands(node)) == 3 for node in run):
        biases = [
            operands(node)[2] if len(operands(node)) == 3 else g.full([width], 0, dtype(x))
            for node, width in zip(run, widths, strict=True)
        ]
        bias = g.concat(biases, 0)
    y = g.op("Gemm", x, weight, bias, **attributes(run[0]))
    for node, part in zip(run, g.split(y, widths, 1), strict=True):
        replace_node(node, [part])
