"""A loop inside a rule, whose count may be a free dimension."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from ipu_bridge.base.dtypes import I64
from ipu_bridge.frontends.paddle.emitter import Emitter
from ipu_bridge.frontends.paddle.rules.control_flow import subgraph


def counted_loop(
    g: Emitter, count: ir.Value, step: Callable[..., Sequence[ir.Value]], *initial: ir.Value
) -> list[ir.Value]:
    """`step` takes the trip's number and the carried values, and returns them for the next trip.

    Whatever else it returns is stacked along a new first axis.
    """
    trip = ir.Value(type=ir.TensorType(ir.DataType.INT64), shape=ir.Shape([]))
    going = ir.Value(type=ir.TensorType(ir.DataType.BOOL), shape=ir.Shape([]))
    carried = [ir.Value(type=value.type) for value in initial]
    body = subgraph(g, lambda: [going, *step(trip, *carried)], [trip, going, *carried])
    operands = (g.scalar(count, I64), g.const(True), *initial)
    results = g.multi("Loop", len(body.outputs) - 1, *operands, body=body)
    for result, inner in zip(results, body.outputs[1:], strict=True):
        result.type = inner.type
    return results
