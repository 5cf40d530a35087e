"""Remove the guard after a Softmax against rows that are wholly minus infinity, where none can be.

Scores are taken to be finite. If they are not, the NaN shows, where the guard would have hidden it.
The pass follows the choice of precision, because a mask's dtype decides whether a sum overflows.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F16, F32
from ipu_bridge.dialect.broadcasts import unrepeated
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.operators import MATRIX_PRODUCTS
from ipu_bridge.dialect.rewrite import remove_if_dead, rewrite
from ipu_bridge.dialect.values import (
    add_origins,
    attributes,
    constant,
    dims,
    dtype,
    operands,
    origins,
    rank,
    scalar,
    source_names,
)
from ipu_bridge.lowering.passes.fusion.matching import made_by, operand_orders, sole_reader, uniform

# A score above -16,000 can be added to this in half precision. One of -16 overflows with -65,504.
_LOWEST_HALF_MASK = -49152.0


def drop_softmax_guards(graph: ir.Graph) -> None:
    rewrite(graph, _unguarded)


def _unguarded(g: Builder, guard: ir.Node) -> ir.Value | None:
    if guard.op_type != "Where":
        return None
    condition, _, weights = operands(guard)
    softmax, test = made_by(weights, "Softmax"), made_by(condition, "IsNaN", "Equal")
    if softmax is None or test is None or dims(guard.outputs[0]) != dims(weights):
        return None
    if test.op_type == "Equal":
        is_needless = _is_never_true(test)
    else:
        is_needless = test.inputs[0] is weights and _keeps_rows_finite(g, softmax)
    if not is_needless:
        return None
    add_origins(softmax, (*origins(test), *origins(guard)))
    return weights


def _is_never_true(equal: ir.Node) -> bool:
    """Match the Attention rule's test, `max(mask) == -inf`, of a mask that is finite."""
    largest, bound = operands(equal)
    reduction = made_by(largest, "ReduceMax")
    if reduction is None or scalar(bound) != -math.inf:
        return False
    return _choice_of_finite(operands(reduction)[0]) is not None


def _keeps_rows_finite(g: Builder, softmax: ir.Node) -> bool:
    """Whether each row has a finite logit. A mask in half precision is raised to make sure."""
    (logits,) = operands(softmax)
    if _is_scores(logits):
        return True
    add = made_by(logits, "Add")
    if add is None or attributes(softmax)["axis"] != rank(logits) - 1:
        return False
    mask = next((mask for scores, mask in operand_orders(add) if _is_scores(scores)), None)
    if mask is None:
        return False
    lowest = _LOWEST_HALF_MASK if dtype(mask) == F16 else float(np.finfo(F32).min)
    if (data := constant(mask)) is not None:
        tops = np.atleast_1d(unrepeated(data)).max(axis=-1)
        return bool(((lowest <= tops) & (tops <= -_LOWEST_HALF_MASK)).all())
    choice = _choice_of_finite(mask)
    if choice is None:
        return False
    condition, *branches = operands(choice)
    fills = [uniform(branch) or 0.0 for branch in branches]
    if max(fills) != 0:
        return False
    if min(fills) >= lowest:
        return True
    if sole_reader(logits) is not softmax:
        return False
    g.move_before(choice)
    raised = g.where(condition, *(g.const(max(fill, lowest), dtype(mask)) for fill in fills))
    add.replace_input_with(operands(add).index(mask), g.expand(raised, dims(mask)))
    source_names(logits).clear()
    remove_if_dead(choice)
    return True


def _choice_of_finite(mask: ir.Value) -> ir.Node | None:
    """The Where that makes a mask from two finite numbers."""
    while view := made_by(mask, "Expand"):
        mask = operands(view)[0]
    choice = made_by(mask, "Where")
    fills = [None] if choice is None else [uniform(value) for value in operands(choice)[1:]]
    return choice if all(fill is not None and math.isfinite(fill) for fill in fills) else None


def _is_scores(value: ir.Value) -> bool:
    """Whether a value is a product without a bias, perhaps reshaped, scaled down or capped."""
    while node := made_by(value, "Reshape", "Transpose", "Mul", "Div"):
        value, *rest = operands(node)
        if node.op_type in ("Mul", "Div"):
            number = abs(scalar(rest[0]) or math.nan)
            gain = number if node.op_type == "Mul" else 1 / number
            if not (gain <= 1 or (made_by(value, "Tanh") and gain < -_LOWEST_HALF_MASK / 4)):
                return False
    node = made_by(value, "Tanh", *MATRIX_PRODUCTS)
    return node is not None and len(operands(node)) < 3
