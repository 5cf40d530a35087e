"""Expand small weights once, while a graph is loaded. The device does so in every call."""

from __future__ import annotations

import onnx_ir as ir

from ipu_bridge.base.dtypes import I8, U8, Array
from ipu_bridge.dialect.operators import CONVOLUTIONS, MATRIX_PRODUCTS, OPERATORS
from ipu_bridge.dialect.values import dtype, is_constant, operands
from ipu_bridge.runtime.simulator.translation import Translation, device_error


class Expansions:
    """The weights of a graph's products that are computed from constants, some of them bytes."""

    def __init__(self, graph: ir.Graph) -> None:
        self._places: dict[ir.Node, int] = {}  # of the nodes that read only constants
        from_bytes: set[ir.Node | None] = set()
        found: list[ir.Value] = []
        for place, node in enumerate(graph):
            inputs = operands(node)
            is_fixed = all(is_constant(x) or x.producer() in self._places for x in inputs)
            if is_fixed and OPERATORS[node.op_type].pure and node.op_type != "Loop":
                self._places[node] = place
                if any(dtype(x) in (I8, U8) or x.producer() in from_bytes for x in inputs):
                    from_bytes.add(node)
            elif node.op_type in MATRIX_PRODUCTS or node.op_type in CONVOLUTIONS:
                found += [x for x in inputs[:2] if x.producer() in from_bytes]
        # A node with several results is left to run, and would write its results again.
        self.weights = dict.fromkeys(x for x in found if len(self._nodes_for(x)[-1].outputs) == 1)
        self.idle_nodes = {weight.producer() for weight in self.weights}
        for node in reversed(self._places):
            is_returned = any(value.is_graph_output() for value in node.outputs)
            if not is_returned and self.idle_nodes.issuperset(node.successors()):
                self.idle_nodes.add(node)

    def computed(self, weight: ir.Value) -> Array:
        translation = Translation()
        for node in self._nodes_for(weight):
            translation.node(node)
        output = translation.output(weight)
        try:
            data: Array = translation.out.session(threads=1, optimize=False).run([output], {})[0]
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise device_error("load", error) from error
        return data

    def _nodes_for(self, weight: ir.Value) -> list[ir.Node]:
        needed, pending = set(), [weight]
        while pending:
            if (node := pending.pop().producer()) is not None and node not in needed:
                needed.add(node)
                pending += operands(node)
        return sorted(needed, key=self._places.__getitem__)
