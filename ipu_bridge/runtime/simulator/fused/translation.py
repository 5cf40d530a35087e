"""Translate a float32 graph without variables, with one kernel for each group that has one.

A group's earlier nodes are written as usual, and dropped at the end because nothing reads them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from ipu_bridge.base.dtypes import F16, F32
from ipu_bridge.dialect.standard import StandardGraph
from ipu_bridge.dialect.values import dtype
from ipu_bridge.executable.executable import Segment
from ipu_bridge.runtime.simulator.fused.affine import convolution_of_scaled, scale_and_shift
from ipu_bridge.runtime.simulator.fused.attention import attention
from ipu_bridge.runtime.simulator.fused.matching import Names
from ipu_bridge.runtime.simulator.fused.products import product_as_output, products_by_part
from ipu_bridge.runtime.simulator.fused.rms_norm import rms_norm
from ipu_bridge.runtime.simulator.fused.rotary import rotary
from ipu_bridge.runtime.simulator.translation import Translation

# Writes the group that ends at a node, and gives its results' names; or None, and writes nothing.
_Fusion = Callable[[StandardGraph, Names, ir.Node], str | list[str] | None]

_BY_LAST_OPERATOR: dict[str, tuple[_Fusion, ...]] = {
    "Add": (scale_and_shift, rotary),
    "Concat": (rotary,),
    "Conv": (convolution_of_scaled,),
    "Div": (rms_norm,),
    "MatMul": (attention,),
    "Mul": (rms_norm,),
    "Reshape": (product_as_output,),
    "Split": (products_by_part,),
}
_MAKE_NEW_WEIGHTS = (convolution_of_scaled, products_by_part)


def may_be_fused(segment: Segment) -> bool:
    """Not if its layers are being looked at, or if it rounds to half after its nodes.

    Even a float32 part is then left alone, since a change in its last bit can turn a rounding.
    """
    shows_layers = not all(value.is_graph_output() for value in segment.streamed_outputs)
    has_half = any(dtype(node.outputs[0]) == F16 for node in segment.model.graph)
    return not shows_layers and not has_half


class FusingTranslation(Translation):
    _shares_weights = False

    def fed_constant(self, value: ir.Value) -> str:
        self._shares_weights = True
        return super().fed_constant(value)

    def _fusions(self, node: ir.Node) -> list[_Fusion]:
        # Unread nodes are not dropped from the body of a loop.
        if dtype(node.outputs[0]) != F32 or self.out.is_in_loop:
            return []
        found = _BY_LAST_OPERATOR.get(node.op_type, ())
        return [f for f in found if not (self._shares_weights and f in _MAKE_NEW_WEIGHTS)]

    def _arithmetic(self, node: ir.Node, inputs: list[str], attrs: dict[str, Any]) -> list[str]:
        for fusion in self._fusions(node):
            if result := fusion(self.out, self._name, node):
                self.out.drops_unread_nodes = True
                return result if isinstance(result, list) else [result]
        return super()._arithmetic(node, inputs, attrs)
