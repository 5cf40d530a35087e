"""Run a variant so that every layer's output comes back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import onnx_ir as ir

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.tensors import IArray
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.layers import Layer
from ipu_bridge.dialect.values import dims, dtype
from ipu_bridge.executable.executable import Variant
from ipu_bridge.inspection.errors import Deviation, layer_deviations
from ipu_bridge.interface.signature import TensorSpec
from ipu_bridge.runtime.loading import load_variant
from ipu_bridge.runtime.session import Session
from ipu_bridge.runtime.simulator.session import SimulatorSession

Samples = Sequence[Sequence[IArray]]  # the inputs of each micro-batch


class LayerOutputs:
    """The same graph with more outputs. On an IPU that is another compile, and more memory."""

    def __init__(self, variant: Variant, session: Session) -> None:
        (segment,) = variant.segments
        graph, streamed = segment.model.graph, segment.streamed_outputs
        produced = {value.name: value for node in graph for value in node.outputs}
        wanted = dict.fromkeys(produced[layer.value] for layer in variant.layers)
        extra = [value for value in wanted if value not in streamed]
        view = ir.GraphView(
            graph.inputs,
            [*streamed, *extra, *graph.outputs[len(streamed) :]],
            nodes=graph,
            initializers=list(graph.initializers.values()),
            opset_imports=graph.opset_imports,
            name=graph.name,
        )
        own = segment.ports.outputs
        specs = (*own, *(TensorSpec(v.name or "", dims(v), dtype(v)) for v in extra))
        model = ir.Model(cast(ir.Graph, view), ir_version=segment.model.ir_version)
        marks.WIDE_OPERATIONS.set(model.graph, marks.WIDE_OPERATIONS.get(graph) or [])
        exposed = replace(segment, model=model, ports=replace(segment.ports, outputs=specs))
        self.variant, self._own_outputs = variant, len(own)
        self._step = load_variant(session, replace(variant, segments=(exposed,)))
        filled = [index for index, spec in enumerate(specs) if not spec.is_empty]
        self._positions = dict(zip((v.name for v in (*streamed, *extra)), filled, strict=True))

    def run(self, inputs: Sequence[IArray]) -> tuple[list[Array], dict[Layer, Array]]:
        """One step's outputs, and the layers' in the source's order and dtypes."""
        results = self._step(inputs)
        layers = {
            layer: results[self._positions[layer.value]].astype(layer.dtype)
            for layer in self.variant.layers
        }
        return results[: self._own_outputs], layers

    def by_tensor(self, inputs: Sequence[IArray]) -> dict[str, Array]:
        """The layers' outputs by the source's tensor names."""
        return {layer.tensor: array for layer, array in self.run(inputs)[1].items()}


def simulated_outputs(variant: Variant, samples: Samples) -> list[list[Array]]:
    return list(map(load_variant(SimulatorSession(), variant), samples))


def simulated_deviations(
    variant: Variant, reference: Variant, samples: Samples
) -> dict[Layer, Deviation]:
    """How far each layer is from the same layer of `reference`, in the source's order."""
    got, expected = (LayerOutputs(v, SimulatorSession()) for v in (variant, reference))
    return layer_deviations((got.run(sample)[1], expected.by_tensor(sample)) for sample in samples)
