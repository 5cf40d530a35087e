"""Find the nodes whose results depend on how many rows there are.

A survey folds shapes for one number of rows, so a branch on that number, or a slice that is long
enough to take them all, leaves no trace in the lowered graph. They are sought in the source.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import Array
from ipu_bridge.compiler.host.graphs import inner_nodes, outer_reads
from ipu_bridge.dialect.rows import RowProof
from ipu_bridge.dialect.values import constant, dims
from ipu_bridge.lowering.survey import Survey

_COPYING = frozenset(
    {"Cast", "Concat", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze"}
)
_TAKING_A_SHAPE = frozenset({"Expand", "Reshape", "Resize"})
_SEEING_THE_COUNT = frozenset({"Shape", "Size", "Slice"})
_ENDLESS = 10**7  # the smallest end that exporters write for "all the rest"


def counting_rows(
    model: ir.Model, nodes: Collection[ir.Node], survey: Survey, proof: RowProof
) -> set[ir.Node]:
    """Those of these nodes that use the number of rows as more than the shape of a result."""
    found: set[ir.Node] = set()
    sizes: set[ir.Value] = set()  # copies of a shape, which may hold the number
    computed: set[ir.Value] = set()  # anything else that was worked out from it
    for node in nodes:
        reads = outer_reads(node)
        results = [_folded(survey, y) for y in node.outputs]
        is_counting = not (sizes.isdisjoint(reads) and computed.isdisjoint(reads))
        if any(inner.op_type in _SEEING_THE_COUNT for inner in inner_nodes(model, node)):
            found.add(node)
        elif any(data is None for data in results):
            is_shaping = node.op_type in _TAKING_A_SHAPE
            if (is_counting and not is_shaping) or _limits_rows(node, survey, proof):
                found.add(node)
        elif node.op_type in ("Shape", "Size") or (is_counting and _copies(node, sizes, computed)):
            for y, data in zip(node.outputs, results, strict=True):
                if data is not None and data.dtype.kind != "i":
                    computed.add(y)
                elif data is not None and (data % proof.rows == 0).any():
                    sizes.add(y)
        elif is_counting:
            computed.update(node.outputs)
    return found


def _copies(node: ir.Node, sizes: set[ir.Value], computed: set[ir.Value]) -> bool:
    """Whether the node only passes sizes on, and does not choose by one."""
    is_choosing = node.op_type != "Concat" and not sizes.isdisjoint(node.inputs[1:])
    return node.op_type in _COPYING and not is_choosing and computed.isdisjoint(node.inputs)


def _folded(survey: Survey, value: ir.Value) -> Array | None:
    if value.const_value is not None:
        return value.const_value.numpy()
    item = survey.item(value)
    return constant(item) if isinstance(item, ir.Value) else None


def _limits_rows(node: ir.Node, survey: Survey, proof: RowProof) -> bool:
    """Whether it is a slice that would drop rows if there were more of them."""
    x = survey.item(node.inputs[0]) if node.op_type == "Slice" and node.inputs[0] else None
    if not isinstance(x, ir.Value):
        return False
    given = {name: np.array(attribute.value) for name, attribute in node.attributes.items()}
    for name, value in zip(("starts", "ends", "axes"), node.inputs[1:], strict=False):
        if value is not None:
            if (data := _folded(survey, value)) is None:
                return True
            given[name] = data
    axes = given.get("axes", range(len(given["starts"])))
    return any(
        axis % len(dims(x)) == proof.axis(x) and (start != 0 or end < _ENDLESS)
        for start, end, axis in zip(given["starts"], given["ends"], axes, strict=True)
    )
