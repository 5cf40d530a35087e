"""Run an executable so that every layer's output comes back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import onnx_ir as ir

from ipu_bridge import _native
from ipu_bridge.base.dtypes import Array
from ipu_bridge.dialect.layers import Layer
from ipu_bridge.dialect.values import dims, dtype
from ipu_bridge.errors import InputError
from ipu_bridge.executable.executable import Executable
from ipu_bridge.interface.signature import TensorSpec
from ipu_bridge.runtime.devices import Device
from ipu_bridge.runtime.program import Program


class LayerProgram:
    """The same graph with more outputs. On an IPU that is another compile, and more memory."""

    def __init__(self, executable: Executable, device: Device) -> None:
        graph, signature = executable.model.graph, executable.signature
        produced = {value.name: value for node in graph for value in node.outputs}
        wanted = dict.fromkeys(produced[layer.value] for layer in executable.layers)
        extra = [value for value in wanted if not value.is_graph_output()]
        view = ir.GraphView(
            graph.inputs,
            [*graph.outputs, *extra],
            nodes=graph,
            initializers=list(graph.initializers.values()),
            opset_imports=graph.opset_imports,
            name=graph.name,
        )
        specs = (*signature.outputs, *(TensorSpec(v.name or "", dims(v), dtype(v)) for v in extra))
        model = ir.Model(cast(ir.Graph, view), ir_version=executable.model.ir_version)
        exposed = replace(executable, model=model, signature=replace(signature, outputs=specs))
        # A layer's first axis need not be the batch, so its rows cannot be joined or cut.
        self._step_rows = (executable.options.batch_size or 0) * executable.options.micro_batches
        exposed = replace(exposed, options=replace(exposed.options, batch_size=None))
        self._program = Program(exposed, device)
        self._layers = executable.layers
        self._own_outputs = len(signature.outputs)
        filled = [index for index, spec in enumerate(specs) if not spec.is_empty]
        self._positions = dict(zip((value.name for value in view.outputs), filled, strict=True))

    def run(self, inputs: Sequence[_native.IArray]) -> tuple[list[Array], dict[Layer, Array]]:
        """The model's outputs, and the layers' in the source's order and dtypes."""
        if self._step_rows and inputs[0].dim(0) != self._step_rows:
            raise InputError(
                f"With batch_size, layers are shown for exactly {self._step_rows} rows."
            )
        results = self._program.run(inputs)
        layers = {
            layer: results[self._positions[layer.value]].astype(layer.dtype)
            for layer in self._layers
        }
        return results[: self._own_outputs], layers
