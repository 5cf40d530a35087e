"""Run a variant so that every layer's output comes back."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.tensors import IArray
from ipu_bridge.dialect.layers import Layer
from ipu_bridge.dialect.values import dims, dtype
from ipu_bridge.executable.executable import Segment, Variant
from ipu_bridge.executable.exposing import with_more_outputs
from ipu_bridge.inspection.errors import Deviation, layer_deviations
from ipu_bridge.interface.signature import TensorSpec
from ipu_bridge.runtime.chain import chained
from ipu_bridge.runtime.loading import load_segments, load_variant
from ipu_bridge.runtime.session import Session
from ipu_bridge.runtime.simulator.session import SimulatorSession

Samples = Sequence[Sequence[IArray]]  # the inputs of each micro-batch


class LayerOutputs:
    """The same graphs with more outputs. On an IPU that is another compile, and more memory.

    Layers that run on the host are not among them.
    """

    def __init__(self, variant: Variant, session: Session) -> None:
        wanted = dict.fromkeys(layer.value for layer in variant.layers)
        ports: dict[str, TensorSpec] = {}  # by the name of the value that each one gives
        segments = [
            _exposing(segment, wanted, ports) if isinstance(segment, Segment) else segment
            for segment in variant.segments
        ]
        own = variant.signature.outputs
        signature = replace(variant.signature, outputs=(*own, *ports.values()))
        exposed = replace(variant, signature=signature, segments=tuple(segments))
        self.variant, self._own_outputs, self._values = variant, len(own), list(ports)
        self._step = chained(exposed, load_segments(session, exposed, False))

    def run(self, inputs: Sequence[IArray]) -> tuple[list[Array], dict[Layer, Array]]:
        """One step's outputs, and the layers' in the source's order and dtypes."""
        results = self._step(inputs)
        values = dict(zip(self._values, results[self._own_outputs :], strict=True))
        layers = {layer: values[layer.value].astype(layer.dtype) for layer in self.variant.layers}
        return results[: self._own_outputs], layers

    def by_tensor(self, inputs: Sequence[IArray]) -> dict[str, Array]:
        """The layers' outputs by the source's tensor names."""
        return {layer.tensor: array for layer, array in self.run(inputs)[1].items()}


def _exposing(segment: Segment, wanted: Container[str], ports: dict[str, TensorSpec]) -> Segment:
    """The segment with the wanted values as outputs. Their ports are added to `ports`."""
    graph, streamed = segment.model.graph, segment.streamed_outputs
    own = dict(zip(streamed, (s for s in segment.ports.outputs if not s.is_empty), strict=True))
    found = {v: v.name or "" for node in graph for v in node.outputs if v.name in wanted}
    extra = {
        v: TensorSpec(f"layer/{n}", dims(v), dtype(v)) for v, n in found.items() if v not in own
    }
    ports.update((name, own.get(value) or extra[value]) for value, name in found.items())
    # The planner found room for the model's own outputs only.
    serial = replace(segment.placement, io_tiles=0, buffering_depth=1, fast_streams=False)
    return with_more_outputs(replace(segment, placement=serial), extra)


def simulated_outputs(variant: Variant, samples: Samples) -> list[list[Array]]:
    return list(map(load_variant(SimulatorSession(), variant), samples))


def simulated_deviations(
    variant: Variant, reference: Variant, samples: Samples
) -> dict[Layer, Deviation]:
    """How far each layer is from the same layer of `reference`, in the source's order."""
    got, expected = (LayerOutputs(v, SimulatorSession()) for v in (variant, reference))
    return layer_deviations((got.run(sample)[1], expected.by_tensor(sample)) for sample in samples)
