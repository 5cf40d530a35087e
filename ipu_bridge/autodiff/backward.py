"""Reverse-mode differentiation of a dialect graph."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ipu_bridge.autodiff import rules  # noqa: F401 (it fills RULES)
from ipu_bridge.autodiff.registry import RULES, Forward, sum_to
from ipu_bridge.base.dtypes import F16, F32
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.operators import ELEMENTWISE, OPERATORS, Gradient
from ipu_bridge.dialect.rewrite import problem
from ipu_bridge.dialect.values import attributes, dims, dtype, operands, origins
from ipu_bridge.errors import CompileError, Refusal


@dataclass(frozen=True)
class Part:
    """The nodes that take one forward node's gradient back to its operands."""

    forward: ir.Node
    operands: tuple[int, ...]  # those that get a gradient
    nodes: Sequence[ir.Node]
    fused: bool


@dataclass(frozen=True)
class Backward:
    """The backward pass of a graph: its nodes, in parts that run in order, and its results."""

    parts: list[Part]
    gradients: dict[ir.Value, ir.Value]  # a value that no gradient reaches has no entry

    @property
    def nodes(self) -> Iterable[ir.Node]:
        return itertools.chain.from_iterable(part.nodes for part in self.parts)


def differentiate(
    graph: ir.Graph, seeds: Mapping[ir.Value, ir.Value], wanted: Collection[ir.Value]
) -> Backward:
    """The gradients of `wanted`, given those of the outputs. The new nodes are not in `graph`."""
    active = set(wanted)
    for node in graph:
        if OPERATORS[node.op_type].gradient is Gradient.RULE and not active.isdisjoint(node.inputs):
            active.update(value for value in node.outputs if dtype(value).kind == "f")
    found = {value: seed for value, seed in seeds.items() if value in active}
    parts = []
    for node in reversed(graph):
        if any(value in found for value in node.outputs):
            try:
                parts += _parts(node, found, active)
            except Refusal as refusal:
                way_out = "Freeze the weights before it, or write that layer another way."
                raise CompileError([problem(node, refusal.cause, way_out)]) from None
    gradients = {value: found[value] for value in wanted if value in found}
    return Backward(_pruned(parts, set(gradients.values())), gradients)


def _builder(node: ir.Node) -> Builder:
    return Builder(ir.Graph([], [], nodes=[]), origins(node))


def _parts(node: ir.Node, found: dict[ir.Value, ir.Value], active: set[ir.Value]) -> list[Part]:
    if node.op_type == "Mod" and node.inputs[1] in active:
        raise Refusal("PopART gives the divisor of a remainder no gradient")
    function, fused = RULES[node.op_type]
    g, sums = _builder(node), _builder(node)

    def widened(values: Iterable[ir.Value | None]) -> list[ir.Value]:
        """The values in float32 for a fused rule, because a kernel computes in float32."""
        return [g.cast(v, F32) if fused and v and dtype(v) == F16 else v for v in values]  # type: ignore[misc]

    forward = Forward(*map(widened, (node.inputs, node.outputs, map(found.get, node.outputs))))
    results = function(g, forward, **attributes(node))
    results = [results] if isinstance(results, ir.Value) else results
    reached = []
    for index, (value, result) in enumerate(zip(node.inputs, results, strict=False)):
        if value is not None and value in active and result is not None:
            if node.op_type in ELEMENTWISE:
                result = sum_to(g, result, dims(value))
            result = g.cast(result, dtype(value))
            found[value] = sums.add(found[value], result) if value in found else result
            reached.append(index)
    return [
        Part(node, tuple(reached), list(g.graph), fused),
        Part(node, (), list(sums.graph), False),
    ]


def _pruned(parts: list[Part], needed: set[ir.Value]) -> list[Part]:
    """The parts without the nodes that no value in `needed` depends on."""
    kept = []
    for part in reversed(parts):
        nodes = []
        for node in reversed(part.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(operands(node))
                nodes.append(node)
        if nodes:
            kept.append(Part(part.forward, part.operands, nodes[::-1], part.fused))
    return kept[::-1]
