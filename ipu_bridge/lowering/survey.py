"""Find out, node by node, how much of a source graph can be lowered."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import BF16, F32, HOST_DTYPES, Array, Dims, DType
from ipu_bridge.base.user_rules import find_user_rule
from ipu_bridge.dialect import traversal
from ipu_bridge.dialect.marks import Origin
from ipu_bridge.dialect.operators import OPERATORS, KernelKind
from ipu_bridge.dialect.values import dtype, new_value
from ipu_bridge.errors import Problem, Refusal, Unsupported
from ipu_bridge.lowering.registry import MAX_NODES, Item
from ipu_bridge.lowering.sweep import Sweep

_PRODUCTS = (
    KernelKind.MATRIX_PRODUCT,
    KernelKind.CONVOLUTION,
    KernelKind.TRANSPOSED_CONVOLUTION,
    KernelKind.RECURRENT,
)


class Survey(Sweep):
    """A sweep that keeps what it learns of each node of the main graph, and throws the rest away.

    `assumed` has the types of results that the host would compute, where those are static.
    """

    def __init__(self, source: ir.Model, assumed: Mapping[ir.Value, tuple[DType, Dims]]) -> None:
        super().__init__(source, ir.Graph([], [], nodes=[]))
        self._assumed = assumed
        self.refused: dict[ir.Node, Problem] = {}
        self.unlowered: set[ir.Node] = set()  # those refused, and those that lack a static input
        self.multiplying: set[ir.Node] = set()  # those with a product, convolution or recurrence
        self.by_origin: dict[Origin, set[ir.Node]] = {}
        self.is_invalid = False  # the model has a fault that the host would not cure

    @property
    def _may_meet_wrong_types(self) -> bool:
        return False  # so a bug in a rule is raised, and never sends its node to the host

    def item(self, value: ir.Value) -> Item:
        """What a value was lowered to, or None if its shape depends on the data."""
        return self._items.get(value)

    def walk(
        self,
        shapes: Mapping[str, Dims],
        constants: Mapping[str, Array],
        outputs: Sequence[ir.Value],
    ) -> None:
        for value in self._source.graph.inputs:
            name, element = value.name or "", _carried(value)
            if element is None:
                self._unknown.add(value)
            elif name in constants or 0 in shapes[name]:
                data: Any = constants[name] if name in constants else np.empty(shapes[name])
                self._items[value] = self.const(data, element)
            else:
                self._items[value] = item = new_value(element, shapes[name], name)
                self.graph.inputs.append(item)
        self._chosen.update(outputs)
        for node in traversal.needed_nodes(self._source.graph, outputs):
            self._survey(node)
            if self._visits > MAX_NODES:
                self.is_invalid = True
                break

    def _survey(self, node: ir.Node) -> None:
        known, last = len(self._problems), self.graph[-1] if len(self.graph) else None
        self._current = node
        self._visit(node)
        if len(self._problems) > known:
            self.refused[node] = self._problems[known]
        for emitted in reversed(self.graph):
            if emitted is last:
                break
            if OPERATORS[emitted.op_type].kernel in _PRODUCTS:
                self.multiplying.add(node)

    def _visit(self, node: ir.Node) -> None:
        for origin in self._origins(node):
            self.by_origin.setdefault(origin, set()).add(self._current)
        if find_user_rule(node.domain, node.op_type, self._scope.opsets.get(node.domain, 1)):
            self.multiplying.add(self._current)  # which keeps it on the device
        super()._visit(node)

    def _record(self, refusal: Refusal) -> None:
        self.is_invalid |= not isinstance(refusal, Unsupported)
        super()._record(refusal)

    def _stand_in(self, node: ir.Node) -> None:
        super()._stand_in(node)
        if node is not self._current:
            return
        self.unlowered.add(node)
        for value in node.outputs:
            if value in self._assumed:
                self._items[value] = stand_in = new_value(*self._assumed[value])
                self._stand_ins.add(stand_in)
                self._unknown.discard(value)
            item = self._items.get(value)
            if isinstance(item, ir.Value) and dtype(item) not in HOST_DTYPES:
                del self._items[value]
                self._unknown.add(value)


def _carried(value: ir.Value) -> DType | None:
    """The dtype in which lowering holds an input, or None if the device cannot take it."""
    if not isinstance(value.type, ir.TensorType) or dtype(value) not in HOST_DTYPES:
        return None
    return F32 if dtype(value) == BF16 else dtype(value)
