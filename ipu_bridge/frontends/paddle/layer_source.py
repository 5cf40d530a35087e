"""A live `paddle.nn.Layer` as a source."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import Array
from ipu_bridge.dialect import marks
from ipu_bridge.errors import OptionError
from ipu_bridge.frontends.comparison import distance, varied
from ipu_bridge.frontends.eager import Run
from ipu_bridge.frontends.live import LiveSource, is_paddle_layer
from ipu_bridge.frontends.paddle.assignment import assign
from ipu_bridge.frontends.paddle.batch_norms import mark_modes
from ipu_bridge.frontends.paddle.capture import capture
from ipu_bridge.frontends.paddle.eager_layer import EagerLayer, held_in_eval_mode, plain_method
from ipu_bridge.frontends.parameters import Parameter, parameters_of


class LayerSource(LiveSource):
    """For training, its weights go by their keys in `state_dict`, which last across runs."""

    def __init__(
        self,
        layer: Any,
        example_inputs: Any,
        input_shapes: Any,
        ends: Sequence[str],
        training: bool,
    ) -> None:
        self.model, self._ends, self._is_trained = layer, ends, training
        self._in_eval_mode = held_in_eval_mode(layer)  # as now, whenever it is captured again
        self._was_in_train_mode = layer.training
        tensors = layer.state_dict().items() if training else ()
        self._keys = {tensor.name: key for key, tensor in reversed(list(tensors))}
        signature = inspect.signature(plain_method(layer, "forward"))
        super().__init__(EagerLayer(layer), signature, example_inputs, input_shapes)
        if training:
            self._refuse_written_buffers()

    def _find_state(self, run: Run) -> None:
        self._written_in_inference = {key: self._eager.value_of(key) for key in run.written}
        self._touched = {*run.written, *run.changed}
        if not self._is_trained:
            super()._find_state(run)

    def _capture(self, examples: Mapping[str, Array], training: bool) -> ir.Model:
        eager = EagerLayer(self.model, training, self._in_eval_mode)
        probes = {name: varied(example) for name, example in examples.items()}
        if training:
            run = eager.run(self._binding, probes)
            model = capture(eager, self._binding, probes, run.results, self._ends)
            held = eager.slots().keys() & {*run.written, *run.changed}
            before = {key: eager.value_of(key) for key in sorted(held)}
            written = {
                key: data
                for key, data in before.items()
                if key not in run.written or distance(run.written[key], data)
            }
            marks.WRITTEN_BUFFERS.set(model, written)
        else:
            expected = self._run_eagerly(probes)
            model = capture(eager, self._binding, probes, expected, self._ends, self._touched)
        for value in list(model.graph.initializers.values()):
            value.name = self._keys.get(value.name, value.name)
        if training:
            mark_modes(model.graph, self._resting_statistics(), self._was_in_train_mode)
        return model

    def _refuse_written_buffers(self) -> None:
        evaluated = self.graph({})  # first, since only this capture is compared with the layer
        trained = self.graph({}, training=True)
        read = {*trained.graph.initializers, *evaluated.graph.initializers}
        statistics = _statistics(_batch_norms(trained.graph))
        written = {key: x for key, x in self._written_in_inference.items() if key in read}
        for key, data in (written | (marks.WRITTEN_BUFFERS.get(trained) or {})).items():
            if key not in statistics and (key in read or data.dtype.kind == "f"):
                raise OptionError(
                    f"The layer's forward changes the buffer {key!r}, and training here changes "
                    "only weights and BatchNorm's statistics. Pass that state as an input."
                )

    def _resting_statistics(self) -> set[str]:
        norms = [part for part in self._in_eval_mode if hasattr(part, "_variance")]
        return {self._keys.get(x.name, x.name) for n in norms for x in (n._mean, n._variance)}

    @functools.cached_property
    def parameters(self) -> Mapping[str, Parameter]:
        graph, tensors = self.graph({}, training=True).graph, self.model.state_dict()
        held_still = _statistics(filter(marks.GLOBAL_STATISTICS.get, _batch_norms(graph)))
        held_still |= self._resting_statistics()
        found = {
            name: _with_own_settings(parameter, tensors.get(name))
            for name, parameter in parameters_of(graph, held_still).items()
        }
        for tensor in self.model.parameters():
            if not tensor.stop_gradient:
                key = self._keys.get(tensor.name, tensor.name)
                found.setdefault(key, Parameter("unused", np.empty(0)))
        return found

    def write_back(self, weights: Mapping[str, Array], target: Any) -> None:
        if target is not None and not is_paddle_layer(target):
            raise OptionError(f"write_back takes a paddle.nn.Layer; got {type(target).__name__}.")
        assign((self.model if target is None else target).state_dict(), weights)


def _batch_norms(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph.all_nodes() if node.op_type == "BatchNormalization"]


def _statistics(norms: Iterable[ir.Node]) -> set[str]:
    return {value.name or "" for node in norms for value in node.inputs[3:] if value}


def _with_own_settings(parameter: Parameter, tensor: Any) -> Parameter:
    decay = getattr(tensor, "regularizer", None)
    return replace(
        parameter,
        is_registered=tensor is not None,
        rate_factor=getattr(tensor, "optimize_attr", {}).get("learning_rate", 1),
        regularizer=None
        if decay is None
        else (type(decay).__name__, getattr(decay, "_coeff", None)),
        is_clipped=getattr(tensor, "need_clip", True),
    )
