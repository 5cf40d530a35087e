"""The record of Loop. `dialect.loops` describes its operands and its body."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from ipu_bridge.base.dtypes import BOOL, DEVICE_DTYPES, I32, Dims, DType
from ipu_bridge.dialect.loops import may_end_early, most_trips
from ipu_bridge.dialect.operators.record import (
    MIXED,
    SAME_IN_ONNX,
    Family,
    Gradient,
    KernelKind,
    Numerics,
    Operator,
    Results,
)
from ipu_bridge.dialect.values import dims, dtype, scalar
from ipu_bridge.errors import Refusal


def _types(values: Sequence[ir.Value]) -> list[tuple[DType, Dims]]:
    return [(dtype(value), dims(value)) for value in values]


def _loop_shapes(*operands: ir.Value, body: ir.Graph, captured: int = 0) -> list[Dims]:
    carried = len(operands) - 2 - captured
    if _types(operands[:2]) != [(I32, ()), (BOOL, ())]:
        raise Refusal("its trip count and condition must be scalars of int32 and bool")
    if _types(operands) != _types(body.inputs):
        raise Refusal("its operands do not have the types that its body takes")
    if carried < 0 or _types(body.outputs[: 1 + carried]) != _types(operands[1 : 2 + carried]):
        raise Refusal("its body changes the type of a carried value")
    trips = int(scalar(operands[0]) or 0)
    stacks = [(trips, *dims(row)) for row in body.outputs[1 + carried :]]
    return [*map(dims, operands[2 : 2 + carried]), *stacks]


def _loop_faults(node: ir.Node) -> Iterator[str]:
    if most_trips(node) < 1:
        yield "PopART's Loop needs a constant, positive trip count"


def _looped(node: ir.Node, index: int, axis: int, y: ir.Value) -> int | None:
    """One condition ends the loop for all positions."""
    return MIXED if may_end_early(node) else None


OPERATORS = {
    "Loop": Operator(
        domain="",
        dtypes=frozenset(DEVICE_DTYPES),
        roles="dcd*",
        optional=1,
        may_be_empty=(),
        attributes={"body": ir.Graph, "captured": int},
        restrictions=_loop_faults,
        shapes=_loop_shapes,
        result_dtypes=(None,),  # those of the body's outputs
        standard=SAME_IN_ONNX,
        numpy=None,
        family=Family.LAYER,
        kernel=KernelKind.LOOP,
        axes=_looped,
        gradient=Gradient.STOPPED,  # PopART has none, so training unrolls every loop
        results=Results.MAY_OVERFLOW,
        numerics=Numerics.NONE,
        carries_infinity=True,
        in_place=False,
        pure=False,  # bodies are neither evaluated nor compared
    )
}
