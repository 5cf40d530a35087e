"""Check on the host the indices that follow from the inputs alone.

An IPU passes over an index that is outside its axis, and gives arbitrary values without an error.
So the few integer nodes between the inputs and such an index are also computed here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.tensors import IArray
from ipu_bridge.dialect.operators import INDICES, OPERATORS
from ipu_bridge.dialect.operators.record import Family
from ipu_bridge.dialect.traversal import run_time_leaves
from ipu_bridge.dialect.values import attributes, constant, dims, dtype, operands, origins
from ipu_bridge.errors import BadIndex, Refusal
from ipu_bridge.executable.executable import Segment
from ipu_bridge.interface.rows import Step, micro_batches


class _Use(NamedTuple):
    """An operand that indexes an axis of this size."""

    indices: ir.Value
    size: int


class _HostNode(NamedTuple):
    node: ir.Node
    uses: list[_Use]
    compute: Callable[..., Any] | None  # None if only its indices are checked
    attrs: dict[str, Any]


def with_index_checks(segment: Segment, step: Step) -> Step:
    """`step`, refusing inputs with a bad index before anything runs."""
    values = segment.streamed_inputs
    nodes = _host_nodes(segment.model.graph, values)
    if not nodes:
        return step
    shapes, count = list(map(dims, values)), segment.micro_batches
    names = [spec.name for spec in segment.ports.inputs if not spec.is_empty]
    read = (value for host in nodes if host.compute for value in operands(host.node))
    constants = {value: data for value in read if (data := constant(value)) is not None}

    def checked_step(inputs: Sequence[IArray]) -> list[Array]:
        for arrays in micro_batches(inputs, shapes, count):
            known = constants | dict(zip(values, arrays, strict=True))
            if fault := _first_fault(nodes, known):
                node, use = fault
                sources = run_time_leaves(use.indices)
                given = {n: known[v] for n, v in zip(names, values, strict=True) if v in sources}
                raise _bad_index(node, use, given)
        return step(inputs)

    return checked_step


def _host_nodes(graph: ir.Graph, inputs: Sequence[ir.Value]) -> list[_HostNode]:
    """The nodes with indices that the host can find, and those that compute them, in order."""
    on_host, candidates = set(inputs), []
    for node in graph:
        if on_host.isdisjoint(node.inputs):
            continue
        operator = OPERATORS[node.op_type]
        uses = [
            _Use(value, _indexed_size(node))
            for index, value in enumerate(node.inputs)
            if value in on_host and operator.role(index) == INDICES
        ]
        is_known = all(v in on_host or constant(v) is not None for v in operands(node))
        # Arithmetic on floats could round differently here, and is too much work to repeat.
        gives_integers = all(dtype(value).kind != "f" for value in node.outputs)
        is_view = operator.family is Family.MOVEMENT and node.inputs[0] in on_host
        compute = operator.numpy if is_known and (gives_integers or is_view) else None
        if compute:
            on_host.update(node.outputs)
        candidates.append((node, uses, compute))
    needed: set[ir.Value] = set()
    found = []
    for node, uses, compute in reversed(candidates):
        is_needed = not needed.isdisjoint(node.outputs)
        if is_needed or uses:
            needed.update(operands(node) if is_needed else (use.indices for use in uses))
            found.append(_HostNode(node, uses, compute if is_needed else None, attributes(node)))
    return found[::-1]


def _indexed_size(node: ir.Node) -> int:
    attrs = attributes(node)
    return attrs["axis_size"] if "axis_size" in attrs else dims(operands(node)[0])[attrs["axis"]]


def _first_fault(
    nodes: Sequence[_HostNode], known: dict[ir.Value, Array]
) -> tuple[ir.Node, _Use] | None:
    for node, uses, compute, attrs in nodes:
        for use in uses:
            indices = known.get(use.indices)
            if indices is not None and (indices.min() < 0 or indices.max() >= use.size):
                return node, use
        if compute and all(value in known for value in operands(node)):
            try:
                with np.errstate(all="ignore"):
                    results = compute(*(v and known[v] for v in node.inputs), **attrs)
            except Refusal:  # a division by zero, so only its results go unchecked
                continue
            results = results if isinstance(results, list) else [results]
            for value, result in zip(node.outputs, results, strict=True):
                known[value] = np.asarray(result).astype(dtype(value), copy=False)
    return None


def _bad_index(node: ir.Node, use: _Use, inputs: dict[str, Array]) -> BadIndex:
    name, op_type = origins(node)[0]
    ranges = " and ".join(f"{n!r}, from {x.min()} to {x.max()}" for n, x in inputs.items())
    return BadIndex(
        f"Cannot run {op_type} {name!r}: an index is outside its axis of {use.size}. It comes from "
        f"the input {ranges}."
    )
