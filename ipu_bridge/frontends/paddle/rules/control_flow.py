"""Branches and loops. The legacy reader brings its own forms to these."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import onnx_ir as ir

from ipu_bridge.base.dtypes import BOOL
from ipu_bridge.dialect.values import dtype
from ipu_bridge.frontends.paddle.emitter import Emitter
from ipu_bridge.frontends.paddle.registry import rule


def subgraph(
    g: Emitter, build: Callable[[], list[ir.Value]], inputs: Sequence[ir.Value] = ()
) -> ir.Graph:
    """A graph of the nodes that `build` emits."""
    outer, g.nodes = g.nodes, []
    try:
        outputs = []
        for result in build():
            outputs.append(g.op("Identity", result))
            outputs[-1].type = result.type
        return ir.Graph(inputs, outputs, nodes=g.nodes, name="body")
    finally:
        g.nodes = outer


def _node(g: Emitter, op_type: str, *operands: Any, **bodies: ir.Graph) -> tuple[ir.Value, ...]:
    results = g.multi(op_type, len(g.operation.outputs), *operands, **bodies)
    for result, inner in zip(
        results[::-1], next(iter(bodies.values())).outputs[::-1], strict=False
    ):
        result.type = inner.type
    return tuple(results)


@rule("if")
def branch(g: Emitter, condition: ir.Value) -> tuple[ir.Value, ...]:
    then, otherwise = (subgraph(g, partial(g.inline, block)) for block in g.operation.blocks)
    return _node(g, "If", g.cast(condition, BOOL), then_branch=then, else_branch=otherwise)


@rule("while")
def loop(g: Emitter, condition: ir.Value, *carried: ir.Value) -> tuple[ir.Value, ...]:
    trip = ir.Value(type=ir.TensorType(ir.DataType.INT64), shape=ir.Shape([]))
    going = ir.Value(type=condition.type, shape=condition.shape)
    inputs = [trip, going, *(ir.Value(type=value.type) for value in carried)]
    (block,) = g.operation.blocks
    body = subgraph(g, partial(g.inline, block, inputs[2:]), inputs)
    initial = list(carried)
    for index, (before, after) in enumerate(zip(inputs[2:], body.outputs[1:], strict=True)):
        # Paddle 2 starts a variable that the loop itself defines with a float placeholder.
        if before.dtype != after.dtype and not before.uses():
            initial[index], before.type = g.const(0, dtype(after)), after.type
    return _node(g, "Loop", None, condition, *initial, body=body)
