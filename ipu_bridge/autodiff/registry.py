"""How a gradient rule is declared.

A rule takes a builder, the forward node as `Forward`, and that node's attributes as keywords. It
returns the gradient of each operand in order, or of the first alone; None where there is none.
What turns out not to be needed is removed afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import onnx_ir as ir

from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.values import dims, rank

Gradients = ir.Value | Sequence[ir.Value | None]
_Function = TypeVar("_Function", bound=Callable[..., Gradients])


@dataclass(frozen=True)
class Forward:
    """A forward node's operands and results, and the gradients that arrive at its results."""

    inputs: Sequence[Any]  # values, or None where omitted
    outputs: Sequence[ir.Value]
    gradients: Sequence[Any]  # of the outputs; None where the loss does not depend on one

    @property
    def x(self) -> ir.Value:
        return self.inputs[0]

    @property
    def y(self) -> ir.Value:
        return self.outputs[0]

    @property
    def dy(self) -> ir.Value:
        return self.gradients[0]


class Rule(NamedTuple):
    function: Callable[..., Gradients]
    fused: bool


RULES: dict[str, Rule] = {}


def gradient(*op_types: str, fused: bool = True) -> Callable[[_Function], _Function]:
    """Register a rule. A fused one is a single kernel, so it is costed and rounded as a whole."""

    def register(function: _Function) -> _Function:
        RULES.update(dict.fromkeys(op_types, Rule(function, fused)))
        return function

    return register


def sum_to(g: Builder, x: ir.Value, shape: Sequence[int]) -> ir.Value:
    """Undo the broadcasting of `shape` to that of `x`."""
    padded = (1,) * (rank(x) - len(shape)) + tuple(shape)
    axes = [axis for axis, size in enumerate(dims(x)) if size != padded[axis]]
    return g.reshape(g.reduce("ReduceSum", x, axes, keepdims=True), shape)
