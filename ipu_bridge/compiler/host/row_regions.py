"""Find work after a data-dependent size that can return to the device.

It can if it treats each row of one tensor alone, as a detector's second stage treats each box. The
rows are then padded to a bucket, or run in several steps, without changing any result.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

import onnx_ir as ir

from ipu_bridge.compiler.host.graphs import outer_reads, part_of
from ipu_bridge.compiler.host.row_counts import counting_rows
from ipu_bridge.compiler.host.stages import Stage
from ipu_bridge.dialect.rows import RowProof
from ipu_bridge.dialect.traversal import needed_nodes
from ipu_bridge.dialect.values import constant, dims
from ipu_bridge.lowering.survey import Survey

_TRIAL_ROWS = 13  # a prime, so that it is unlikely to be another axis's size
_LAYERS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})


class RowRegion(NamedTuple):
    """A host stage, divided around the nodes that can leave it."""

    before: Stage
    rows: ir.Value  # the region's one input, whose first size depends on the data
    region: Stage
    after: Stage


def row_regions(model: ir.Model, stage: Stage) -> Iterator[RowRegion]:
    """Each region that begins at a layer with constant weights, the earliest first."""
    for node in stage.nodes:
        reads = [value for value in outer_reads(node) if value.const_value is None]
        may_begin = node.op_type in _LAYERS and len(reads) == 1 and _has_free_rows_only(reads[0])
        if may_begin and (found := _region_from(model, stage, reads[0])):
            yield found


def _has_free_rows_only(value: ir.Value) -> bool:
    sizes = [isinstance(size, int) for size in value.shape or ()]
    return bool(sizes) and not sizes[0] and all(sizes[1:])


def _region_from(model: ir.Model, stage: Stage, rows: ir.Value) -> RowRegion | None:
    nodes = _computed_from(stage.nodes, rows)
    results = [value for node in nodes for value in node.outputs if value.const_value is None]
    survey = Survey(part_of(model, nodes, results), {})
    survey.walk({rows.name or "": (_TRIAL_ROWS, *(rows.shape or ())[1:])}, {}, results)  # type: ignore[arg-type]
    proof = RowProof(survey.graph, _TRIAL_ROWS)

    def is_size(value: ir.Value) -> bool:
        item = survey.item(value)
        return isinstance(item, ir.Value) and constant(item) is not None

    def is_by_row(value: ir.Value, may_be_merged: bool) -> bool:
        item = survey.item(value)
        if not isinstance(item, ir.Value) or (axis := proof.axis(item)) is None:
            return False
        return may_be_merged or dims(item)[axis] == _TRIAL_ROWS

    counting = counting_rows(model, nodes, survey, proof)
    kept = [
        node
        for node in nodes
        if node not in survey.unlowered
        and node not in counting
        and all(is_size(y) or is_by_row(y, True) for y in node.outputs if y.uses())
    ]
    while True:
        nodes = _computed_from(kept, rows)
        # The host works out sizes for itself, since the region would know only its bucket's.
        given = {y for node in nodes for y in node.outputs if not is_size(y)}
        on_host = needed_nodes(stage.nodes, stage.outputs, given)
        read = {*stage.outputs, *(value for node in on_host for value in outer_reads(node))}
        outputs = [value for value in results if value in given and value in read]
        if not (unfit := {y.producer() for y in outputs if not is_by_row(y, False)}):
            break
        kept = [node for node in nodes if node not in unfit]
    region = dict.fromkeys(needed_nodes(nodes, outputs))
    if survey.multiplying.isdisjoint(region):
        return None
    late: dict[ir.Node, None] = {}
    for node in on_host:
        if any(value in given or value.producer() in late for value in outer_reads(node)):
            late[node] = None
    early = {
        n: None for n in needed_nodes(stage.nodes, [*stage.outputs, rows], given) if n not in late
    }
    wanted = {*stage.outputs, rows, *(value for node in late for value in outer_reads(node))}
    leaving = [y for node in early for y in node.outputs if y in wanted and y.const_value is None]
    rest = [value for value in stage.outputs if value not in {*leaving, *outputs}]
    return RowRegion(
        Stage(True, early, leaving), rows, Stage(False, region, outputs), Stage(True, late, rest)
    )


def _computed_from(nodes: Collection[ir.Node], rows: ir.Value) -> dict[ir.Node, None]:
    """The nodes that follow from this tensor and constants alone."""
    known, found = {rows}, dict[ir.Node, None]()
    for node in nodes:
        reads = [value for value in outer_reads(node) if value.const_value is None]
        if reads and known.issuperset(reads):
            known.update(node.outputs)
            found[node] = None
    return found
