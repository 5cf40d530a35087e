"""Run a very large standard graph as a chain of ONNX Runtime sessions.

ONNX Runtime searches the lists of inputs and outputs for every operand when it opens a graph, and
for every input at each run. A training step has both for each weight, so its cost would grow with
the square of the model. Its passes also slow down once a graph outgrows the processor's cache.
Pieces of a bounded size keep the cost linear.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import onnx
import onnxruntime as ort
from onnx import helper

from ipu_bridge.base.dtypes import Array


@dataclass(frozen=True)
class _Piece:
    nodes: Sequence[onnx.NodeProto]
    inputs: list[str]
    constants: list[str]
    outputs: list[str]
    last_reads: list[str]  # the inputs that nothing needs after this piece


class SessionChain:
    """Has the `run` of one session for the whole graph, whose outputs must be nodes' results."""

    def __init__(
        self,
        model: onnx.ModelProto,
        nodes_per_piece: int,
        open_session: Callable[[onnx.ModelProto], ort.InferenceSession],
    ) -> None:
        constants = {tensor.name: tensor for tensor in model.graph.initializer}
        declared = {info.name: info for info in model.graph.input}
        self._outputs = [info.name for info in model.graph.output]
        self._sessions: list[tuple[ort.InferenceSession, list[str], list[str], list[str]]] = []
        for piece in _cut(model.graph, nodes_per_piece):
            part = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
            part.graph.name = model.graph.name
            part.graph.node.extend(piece.nodes)
            part.graph.input.extend(declared[name] for name in piece.inputs)
            part.graph.initializer.extend(constants[name] for name in piece.constants)
            part.graph.output.extend(onnx.ValueInfoProto(name=name) for name in piece.outputs)
            session = open_session(part)
            declared |= {output.name: _as_input(output) for output in session.get_outputs()}
            self._sessions.append((session, piece.inputs, piece.outputs, piece.last_reads))

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Array]) -> list[Array]:
        values = dict(feeds)
        for session, inputs, outputs, last_reads in self._sessions:
            results = session.run(outputs, {name: values[name] for name in inputs})
            values.update(zip(outputs, results, strict=True))
            for name in last_reads:
                del values[name]
        return [values[name] for name in output_names or self._outputs]


def _cut(graph: onnx.GraphProto, size: int) -> list[_Piece]:
    """Goes backwards, so that each piece knows which of its results are needed later."""
    constants = {tensor.name for tensor in graph.initializer}
    needed, pieces = {info.name for info in graph.output}, []
    for start in reversed(range(0, len(graph.node), size)):
        nodes = graph.node[start : start + size]
        written = {name for node in nodes for name in node.output}
        if outputs := sorted(written & needed):
            read = {name for node in nodes for name in node.input if name} - written
            inputs = read - constants
            last_reads = sorted(inputs - needed)
            pieces.append(
                _Piece(nodes, sorted(inputs), sorted(read & constants), outputs, last_reads)
            )
            needed |= inputs
    return pieces[::-1]


def _as_input(output: ort.NodeArg) -> onnx.ValueInfoProto:
    """ONNX Runtime gives the same empty shape for a scalar and an unknown rank, so none is set."""
    element = output.type.removeprefix("tensor(").removesuffix(")").upper()
    code = onnx.TensorProto.DataType.Value(element)
    return helper.make_tensor_value_info(output.name, code, output.shape or None)
