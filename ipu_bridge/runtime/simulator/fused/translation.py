"""Translate a float32 graph without variables, with one kernel for each group that has one.

A group's earlier nodes are written as usual, and dropped at the end because nothing reads them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from ipu_bridge.base.dtypes import F16, F32
from ipu_bridge.dialect.operators import PRODUCTS
from ipu_bridge.dialect.standard import StandardGraph
from ipu_bridge.dialect.values import dtype
from ipu_bridge.executable.executable import Segment
from ipu_bridge.runtime.simulator.fused.affine import convolution_of_scaled, scale_and_shift
from ipu_bridge.runtime.simulator.fused.attention import attention
from ipu_bridge.runtime.simulator.fused.matching import Names
from ipu_bridge.runtime.simulator.fused.rms_norm import rms_norm
from ipu_bridge.runtime.simulator.fused.rotary import rotary
from ipu_bridge.runtime.simulator.translation import Translation
from ipu_bridge.runtime.simulator.watch import Rounding

# Writes the group that ends at a node, and gives the result's name; or None, and writes nothing.
_Fusion = Callable[[StandardGraph, Names, ir.Node], str | None]

_BY_LAST_OPERATOR: dict[str, tuple[_Fusion, ...]] = {
    "Add": (scale_and_shift, rotary),
    "Concat": (rotary,),
    "Conv": (convolution_of_scaled,),
    "Div": (rms_norm,),
    "MatMul": (attention,),
    "Mul": (rms_norm,),
}


def may_be_fused(segment: Segment) -> bool:
    """Not if its layers are being looked at, or if it rounds to half after its nodes.

    Even a float32 part is then left alone, since a change in its last bit can turn a rounding.
    """
    shows_layers = not all(value.is_graph_output() for value in segment.streamed_outputs)
    has_half = any(dtype(node.outputs[0]) == F16 for node in segment.model.graph)
    return not shows_layers and not has_half


class FusingTranslation(Translation):
    def __init__(self, rounding: Rounding | None = None) -> None:
        super().__init__(rounding)
        self._shared: set[ir.Value] = set()

    def fed_constant(self, value: ir.Value) -> str:
        self._shared.add(value)
        return super().fed_constant(value)

    def _may_end_group(self, node: ir.Node) -> bool:
        """Unread nodes stay in the body of a loop, and a changed weight could not be shared."""
        has_shared_weight = node.op_type in PRODUCTS and node.inputs[1] in self._shared
        return dtype(node.outputs[0]) == F32 and not self.out.is_in_loop and not has_shared_weight

    def _arithmetic(self, node: ir.Node, inputs: list[str], attrs: dict[str, Any]) -> list[str]:
        if node.op_type in _BY_LAST_OPERATOR and self._may_end_group(node):
            for fusion in _BY_LAST_OPERATOR[node.op_type]:
                if result := fusion(self.out, self._name, node):
                    self.out.drops_unread_nodes = True
                    return [result]
        return super()._arithmetic(node, inputs, attrs)
