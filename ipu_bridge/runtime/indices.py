"""Check on the host the indices that follow from the inputs alone.

An IPU passes over an index that is outside its axis, and gives arbitrary values without an error.
So the few integer nodes between the inputs and such an index are also computed here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import I32, Array
from ipu_bridge.base.tensors import IArray
from ipu_bridge.dialect.loops import body_of, carried_count, may_end_early, most_trips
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
    body: list[_HostNode]  # of a Loop


def with_index_checks(segment: Segment, step: Step) -> Step:
    """`step`, refusing inputs with a bad index before anything runs."""
    values = segment.streamed_inputs
    nodes = _host_nodes(segment.model.graph, values)
    if not nodes:
        return step
    shapes, count = list(map(dims, values)), segment.micro_batches
    names = [spec.name for spec in segment.ports.inputs if not spec.is_empty]
    constants = _constants(nodes)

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


def checks_every_index(segment: Segment) -> bool:
    """Whether no index can be bad once `with_index_checks` has let a step begin."""
    graph = segment.model.graph
    hosted = _host_nodes(graph, segment.streamed_inputs)
    checked = {(host.node, use.indices) for host in hosted for use in host.uses}
    return all(node.op_type != "Loop" for node in graph) and all(
        constant(value) is not None or (node, value) in checked
        for node in graph
        for index, value in enumerate(node.inputs)
        if value is not None and OPERATORS[node.op_type].role(index) == INDICES
    )


def _constants(nodes: Sequence[_HostNode]) -> dict[ir.Value, Array]:
    read = (value for host in nodes if host.compute for value in operands(host.node))
    return {value: data for value in read if (data := constant(value)) is not None}


def _captured(loop: ir.Node) -> dict[ir.Value, ir.Value]:
    """The outer value that each of the body's last inputs stands for."""
    own = 2 + carried_count(loop)
    return dict(zip(body_of(loop).inputs[own:], operands(loop)[own:], strict=True))


def _host_body(loop: ir.Node, on_host: set[ir.Value]) -> list[_HostNode]:
    """The nodes of a body whose indices follow from the inputs and the trip's number."""
    if may_end_early(loop):  # a trip that is not taken may have any index
        return []
    body, given = body_of(loop), [x for x, outer in _captured(loop).items() if outer in on_host]
    nodes = _host_nodes(body, [body.inputs[0], *given])
    read = (v for host in nodes for use in host.uses for v in run_time_leaves(use.indices))
    return nodes if any(host.body for host in nodes) or set(given).intersection(read) else []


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
        body = _host_body(node, on_host) if node.op_type == "Loop" else []
        candidates.append((node, uses, compute, body))
    needed: set[ir.Value] = set()
    found = []
    for node, uses, compute, body in reversed(candidates):
        is_needed = not needed.isdisjoint(node.outputs)
        if is_needed or uses or body:
            needed.update(operands(node) if is_needed or body else (use.indices for use in uses))
            computes = compute if is_needed else None
            found.append(_HostNode(node, uses, computes, attributes(node), body))
    return found[::-1]


def _indexed_size(node: ir.Node) -> int:
    attrs = attributes(node)
    return attrs["axis_size"] if "axis_size" in attrs else dims(operands(node)[0])[attrs["axis"]]


def _first_fault(
    nodes: Sequence[_HostNode], known: dict[ir.Value, Array]
) -> tuple[ir.Node, _Use] | None:
    for node, uses, compute, attrs, body in nodes:
        if body and (fault := _fault_in_trips(node, body, known)):
            return fault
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


def _fault_in_trips(
    loop: ir.Node, nodes: Sequence[_HostNode], known: dict[ir.Value, Array]
) -> tuple[ir.Node, _Use] | None:
    """The fault is given with an outer value that its indices come from."""
    captured, number = _captured(loop), body_of(loop).inputs[0]
    given = _constants(nodes) | {x: known[v] for x, v in captured.items() if v in known}
    for trip in range(most_trips(loop)):
        if fault := _first_fault(nodes, given | {number: np.array(trip, I32)}):
            node, use = fault
            leaves = run_time_leaves(use.indices)
            source = next((v for x, v in captured.items() if x in leaves), use.indices)
            return node, _Use(source, use.size)
    return None


def _bad_index(node: ir.Node, use: _Use, inputs: dict[str, Array]) -> BadIndex:
    name, op_type = origins(node)[0]
    ranges = " and ".join(f"{n!r}, from {x.min()} to {x.max()}" for n, x in inputs.items())
    return BadIndex(
        f"Cannot run {op_type} {name!r}: an index is outside its axis of {use.size}. It comes from "
        f"the input {ranges}."
    )
