"""Carry a Paddle operator that has a user's rule into ONNX as it is, for lowering to apply."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from ipu_bridge.base.user_rules import PADDLE
from ipu_bridge.errors import Refusal
from ipu_bridge.frontends.paddle.emitter import Emitter


def left_to_user_rule(g: Emitter, /, *operands: Any, **attributes: Any) -> tuple[Any, ...]:
    """An ONNX node has no lists of tensors, so theirs are spread among its inputs and outputs."""
    operation = g.operation
    if operation.blocks:
        raise Refusal("it has blocks, which a user's rule cannot take")
    inputs = [x for given in operands for x in (given if isinstance(given, list) else [given])]
    count = sum(len(output) if isinstance(output, list) else 1 for output in operation.outputs)
    results = g.multi(operation.type.removeprefix("legacy "), count, *inputs)
    node = g.nodes[-1]
    node.domain = PADDLE
    for name, given in attributes.items():
        if given is not None:
            node.attributes.add(_attribute(name, given))
    for value in results:
        value.type = None  # Paddle's declared one takes its place
    remaining = iter(results)
    return tuple(
        [next(remaining) for _ in output] if isinstance(output, list) else next(remaining)
        for output in operation.outputs
    )


def _attribute(name: str, given: Any) -> ir.Attr:
    if given == []:
        return ir.AttrInt64s(name, [])
    try:
        return ir.convenience.convert_attribute(name, given)
    except (TypeError, ValueError):
        raise Refusal(f"its attribute {name}={given!r} cannot be given to a user's rule") from None
