"""Two kinds of state that need no second copy of themselves: the unchanged, and the cache.

The planner and the model that PopART is given must agree on them, so both ask here.
"""

from __future__ import annotations

import onnx_ir as ir

from ipu_bridge.dialect.operators import OPERATORS, Family
from ipu_bridge.dialect.values import attributes, dims, operands, rank

_ORDER_KEEPING = ("Identity", "Reshape")


def is_unchanged(old: ir.Value, new: ir.Value) -> bool:
    """Whether the state's next value is the present one."""
    return _reshaped_from(new)[-1] is old


def cache_write(old: ir.Value, new: ir.Value) -> ir.Node | None:
    """The scatter that makes the state's next value, if nothing else reads the present one.

    The variable can then be replaced at once, and later nodes can read the variable.
    """
    scatter = _reshaped_from(new)[-1].producer()
    if scatter is None or scatter.op_type != "ScatterElements":
        return None
    before = _reshaped_from(operands(scatter)[0])
    is_private = all(len(value.uses()) == 1 and not value.is_graph_output() for value in before)
    return scatter if before[-1] is old and is_private else None


def writes_whole_rows(scatter: ir.Node) -> bool:
    """Whether all the elements along the last axis go to the same position."""
    indices = operands(scatter)[1]
    is_across_rows = attributes(scatter)["axis"] < rank(indices) - 1
    return is_across_rows and dims(indices)[-1] > 1 and _repeats_along_rows(indices)


def _reshaped_from(value: ir.Value) -> list[ir.Value]:
    """The value, and then each earlier one that has the same elements in the same order."""
    chain = [value]
    while (node := chain[-1].producer()) is not None and node.op_type in _ORDER_KEEPING:
        chain.append(operands(node)[0])
    return chain


def _repeats_along_rows(value: ir.Value) -> bool:
    """Whether the last axis comes only from broadcasting."""
    seen, pending = {value}, [value]
    while pending:
        value = pending.pop()
        node, width = value.producer(), dims(value)[-1:]
        if width in ((), (1,)):
            continue
        if node is None or node.op_type == "Constant":
            return False
        operator, sources = OPERATORS[node.op_type], operands(node)
        if node.op_type == "Expand" or (
            node.op_type in _ORDER_KEEPING and dims(sources[0])[-1:] == width
        ):
            sources = sources[:1]
        elif operator.family is not Family.ELEMENTWISE or not operator.pure:
            return False
        pending += set(sources) - seen
        seen.update(sources)
    return True
