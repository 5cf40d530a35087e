"""Branches and loops. The legacy reader brings its own forms to these."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ipu_bridge.dialect.values import BOOL
from ipu_bridge.frontends.paddle.emitter import Emitter
from ipu_bridge.frontends.paddle.program import Block
from ipu_bridge.frontends.paddle.registry import rule


def _body(g: Emitter, block: Block, inputs: Sequence[ir.Value], hidden: int = 0) -> ir.Graph:
    """The first `hidden` inputs are ONNX's own, unknown to the block."""
    outer, g.nodes = g.nodes, []
    try:
        outputs = [g.op("Identity", result) for result in g.inline(block, inputs[hidden:])]
        return ir.Graph(inputs, outputs, nodes=g.nodes, name="body")
    finally:
        g.nodes = outer


def _node(g: Emitter, op_type: str, *operands: Any, **bodies: ir.Graph) -> tuple[ir.Value, ...]:
    results = g.multi(op_type, len(g.operation.outputs), *operands, **bodies)
    for result, inner in zip(results[::-1], next(iter(bodies.values())).outputs[::-1]):
        result.type = inner.type
    return tuple(results)


@rule("if")
def branch(g: Emitter, condition: ir.Value) -> tuple[ir.Value, ...]:
    then, otherwise = (_body(g, block, []) for block in g.operation.blocks)
    return _node(g, "If", g.cast(condition, BOOL), then_branch=then, else_branch=otherwise)


@rule("while")
def loop(g: Emitter, condition: ir.Value, *carried: ir.Value) -> tuple[ir.Value, ...]:
    trip = ir.Value(type=ir.TensorType(ir.DataType.INT64), shape=ir.Shape([]))
    going = ir.Value(type=condition.type, shape=condition.shape)
    inputs = [trip, going, *(ir.Value(type=value.type) for value in carried)]
    (block,) = g.operation.blocks
    return _node(g, "Loop", None, condition, *carried, body=_body(g, block, inputs, hidden=2))
