"""A `paddle.autograd.PyLayer`: a user's forward function, with a backward one of its own."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from ipu_bridge.dialect import marks
from ipu_bridge.dialect.values import dtype
from ipu_bridge.frontends.paddle.emitter import Emitter
from ipu_bridge.frontends.paddle.registry import rule


@rule("pylayer")
def py_layer(g: Emitter, *operands: Any, backward_function_id: int = -1) -> tuple[ir.Value, ...]:
    """A saved program has only the forward block, so no gradient may pass through its results."""
    results = []
    for result in g.inline(g.operation.blocks[0]):
        copy = g.op("Identity", result)
        if dtype(copy).kind not in "biu":
            marks.OWN_BACKWARD.set(g.nodes[-1], True)
        results.append(copy)
    return tuple(results)
