"""The integer operations that have 64 bits in the source, and may wrap around in the device's 32.

Later passes spell some of them out in steps that wrap on purpose. So each is recorded whole, and
its operands are found again by a source name, which follows a value through every rewrite.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from ipu_bridge.base.dtypes import Array
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.loops import with_bodies
from ipu_bridge.dialect.marks import WideOperation
from ipu_bridge.dialect.values import (
    attributes,
    constant,
    dims,
    dtype,
    operands,
    origins,
    source_names,
)

# The operators whose integer results can be larger than their operands' dtype holds.
MAY_WRAP = frozenset(
    {"Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Cast", "MatMul", "Gemm"}
    | {"CumSum", "ReduceSum", "ReduceProd", "ScatterReduce"}
)


def record_wide_operation(graph: ir.Graph, node: ir.Node) -> None:
    """Record a node that has been narrowed."""
    records = marks.WIDE_OPERATIONS.setdefault(graph, [])
    origin, result = origins(node)[0], node.outputs[0]
    given: list[str | Array] = []
    for index, value in enumerate(operands(node)):
        if (data := constant(value)) is None:
            source_names(value).append(f"{origin.name}/operand.{len(records)}.{index}")
        given.append(source_names(value)[-1] if data is None else data)
    records.append(
        WideOperation(
            origin, node.op_type, attributes(node), tuple(given), dtype(result).name, dims(result)
        )
    )


def wide_operations(graph: ir.Graph) -> list[tuple[WideOperation, list[ir.Value | Array]]]:
    """Each recorded operation whose operands the graph still has, with those operands."""
    records = [r for scope in with_bodies(graph) for r in marks.WIDE_OPERATIONS.get(scope) or ()]
    if not records:
        return []
    values = {
        name: value
        for value in (*graph.initializers.values(), *_run_time_values(graph))
        for name in marks.SOURCE_NAMES.get(value) or ()
    }
    return [
        (record, [values[x] if isinstance(x, str) else x for x in record.operands])
        for record in records
        if all(x in values for x in record.operands if isinstance(x, str))
    ]


def restore_wide_operations(graph: ir.Graph, records: list[WideOperation]) -> None:
    """For a graph from a file, whose records name their operands as the graph does."""
    wanted = {x for record in records for x in record.operands if isinstance(x, str)}
    for value in _run_time_values(graph):
        if value.name in wanted:
            source_names(value).append(value.name)
    marks.WIDE_OPERATIONS.set(graph, records)


def _run_time_values(graph: ir.Graph) -> Iterator[ir.Value]:
    for scope in with_bodies(graph):
        yield from scope.inputs
        yield from (value for node in scope for value in node.outputs)
