"""A segment as the ONNX model that a PopART session takes."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import onnx_ir as ir

from ipu_bridge.base.dtypes import BOOL, I32, Array
from ipu_bridge.dialect.operators import GRAPHCORE
from ipu_bridge.dialect.values import dtype, is_trainable, new_constant, new_value, stored
from ipu_bridge.executable.executable import Segment, weight_variable
from ipu_bridge.executable.popart_state import Variables, add_variable_in_training
from ipu_bridge.executable.ports import as_held


def popart_model(segment: Segment, variables: Mapping[str, Array]) -> ir.Model:
    """In a graph with variables, those are the only initializers, and hold the values given.

    PopART then treats every initializer as a variable: it would train epsilons and masks, and fold
    none. So true constants become Constant nodes.
    """
    if not segment.state and not segment.trained:
        return segment.model
    model = segment.model.clone()
    copy, graph = Segment(model, segment.ports, segment.placement, segment.state), model.graph
    for value in [v for v in graph.initializers.values() if not is_trainable(v)]:
        _as_constant_node(graph, value)
    for name, value in copy.trained.items():
        value.const_value = ir.Tensor(variables[weight_variable(name)], name=value.name)
    add = partial(add_variable_in_training, graph) if segment.gradients else Variables(graph).add
    inputs, outputs = len(copy.streamed_inputs), len(copy.streamed_outputs)
    for name in segment.state:
        variable, update = graph.inputs.pop(inputs), graph.outputs.pop(outputs)
        add(variable, update, as_held(variables[name], dtype(variable)))
        model.opset_imports[GRAPHCORE] = 1
    return model


def _as_constant_node(graph: ir.Graph, value: ir.Value) -> None:
    name, data = value.name or "", stored(value)
    assert data is not None
    del graph.initializers[name]
    result = new_value(data.dtype, data.shape, name)
    if data.dtype == BOOL:  # PopART reads a boolean Constant four bytes at a time
        wide = new_value(I32, data.shape, f"{name}/int32")
        tensor = new_constant(data.astype(I32)).const_value
        nodes = [
            ir.node("Constant", [], {"value": tensor}, outputs=[wide]),
            ir.node("Cast", [wide], {"to": ir.DataType.BOOL.value}, outputs=[result]),
        ]
    else:
        nodes = [ir.node("Constant", [], {"value": value.const_value}, outputs=[result])]
    graph.insert_before(graph[0], nodes)
    value.replace_all_uses_with(result)
