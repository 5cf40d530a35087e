"""A model from a file, or ONNX in memory, as a source."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import Array, Dims, DType
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.traversal import subgraphs
from ipu_bridge.dialect.values import is_absent
from ipu_bridge.errors import OptionError
from ipu_bridge.frontends.live import is_paddle_layer
from ipu_bridge.frontends.onnx.for_training import prepare_for_training
from ipu_bridge.frontends.onnx.variables import lift_variables
from ipu_bridge.frontends.paddle.assignment import assign
from ipu_bridge.frontends.parameters import Parameter, parameters_of
from ipu_bridge.frontends.source import Source, declared_spec, host_dtype


class StoredSource(Source):
    """One graph serves every shape that it allows, in inference and in training."""

    def __init__(self, model: ir.Model, training: bool = False) -> None:
        """It takes the model over, and may change it."""
        graph, self._model = model.graph, model
        self.state = lift_variables(model)
        # The graph may be a view, which cannot list its own subgraphs.
        bodies = [body for node in graph for body in subgraphs(node)]
        scopes = (graph, *bodies, *(inner for body in bodies for inner in body.subgraphs()))
        self.has_weights = not any(is_absent(v) for g in scopes for v in g.initializers.values())
        is_paddle = any(map(marks.PARAMETER.is_on, graph.initializers.values()))
        self._held_still = prepare_for_training(model) if training and not is_paddle else []
        self.inputs = tuple(
            replace(declared_spec(value), dtype=_input_dtype(value)) for value in graph.inputs
        )
        self.default_rows = {
            value.name or "": rows
            for value in graph.inputs
            if (rows := marks.DEFAULT_BATCH.get(value))
        }

    def graph(self, shapes: Mapping[str, Dims], training: bool = False) -> ir.Model:
        return self._model

    @functools.cached_property
    def parameters(self) -> Mapping[str, Parameter]:
        return parameters_of(self._model.graph, self._held_still)

    def write_back(self, weights: Mapping[str, Array], target: Any) -> None:
        if not is_paddle_layer(target):
            raise OptionError(
                "The source was a file, so give write_back the paddle.nn.Layer to fill."
            )
        assign({tensor.name: tensor for tensor in target.state_dict().values()}, weights)


def _input_dtype(value: ir.Value) -> DType:
    is_text = isinstance(value.type, ir.TensorType) and value.dtype == ir.DataType.STRING
    return np.dtype(object) if is_text else host_dtype(value, "input")
