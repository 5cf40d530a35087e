"""Mark the places where Paddle passes no gradient back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ipu_bridge.dialect import marks
from ipu_bridge.frontends.paddle.complex_values import Complex
from ipu_bridge.frontends.paddle.emitter import Emitter

# The float operands that an operator's backward kernel in Paddle computes no gradient for.
_WITHOUT_GRADIENT = {
    "share_data": (0,),  # this is `detach`
    "lerp": (2,),
    "scale": (1,),
    "clip": (1, 2),
    "roi_align": (1,),
    "cross_entropy_with_softmax": (1,),
    "kldiv_loss": (1,),
    "bce_loss": (1,),
    "log_loss": (1,),
    "sigmoid_cross_entropy_with_logits": (1, 2),
    "sigmoid_cross_entropy_with_logits_v1": (1, 2),
    "nll_loss": (2,),
    "label_smooth": (1,),
}


def with_stops(g: Emitter, op_type: str, operands: Sequence[Any]) -> list[Any]:
    """The operands, with a stop before each that Paddle gives no gradient."""
    positions = _WITHOUT_GRADIENT.get(op_type, ())
    return [stopped(g, x) if index in positions else x for index, x in enumerate(operands)]


def stopped(g: Emitter, x: Any) -> Any:
    """A copy of an operand through which no gradient goes back, if one could."""
    return _marked_copy(g, x, marks.STOPS_GRADIENT)


def untracked(g: Emitter, x: Any) -> Any:
    """A copy of an operand that was overwritten without Paddle's autograd knowing."""
    return _marked_copy(g, x, marks.UNTRACKED_WRITE)


def _marked_copy(g: Emitter, x: Any, mark: marks.Mark[ir.Node, bool]) -> Any:
    if isinstance(x, Complex):
        return Complex(_marked_copy(g, x.real, mark), _marked_copy(g, x.imag, mark))
    if not isinstance(x, ir.Value) or x.dtype is None or not x.dtype.is_floating_point():
        return x
    if x.const_value is not None and marks.PARAMETER.get(x) != "learnt":
        return x
    copy = g.op("Identity", x)
    copy.shape = x.shape
    mark.set(g.nodes[-1], True)
    return copy
