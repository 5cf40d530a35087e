"""The model being trained, as a source graph for any shapes and either mode."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.autodiff.optimizers import Optimizer
from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.tensors import from_numpy_like
from ipu_bridge.dialect import marks
from ipu_bridge.errors import OptionError
from ipu_bridge.frontends import reading
from ipu_bridge.frontends.live import named_examples
from ipu_bridge.training.exported import prepare


class FileSource:
    """A file, or ONNX in memory. One graph serves every shape that it allows, and both modes."""

    examples = None
    unused: tuple[str, ...] = ()

    def __init__(self, source: Any, ends: tuple[str, ...]) -> None:
        model = reading.read(source, ends=ends)
        self.model = model.clone() if model is source else model
        is_paddle = any(marks.PARAMETER.is_on(v) for v in self.model.graph.initializers.values())
        self.frozen = () if is_paddle else tuple(prepare(self.model))

    def require_plain(self, weights: Collection[str], optimizer: Optimizer) -> None:
        """A file records nothing about how its weights are updated."""

    def graph_for(self, examples: Any, shapes: Any, training: bool) -> ir.Model:
        return self.model

    def write_back(self, layer: Any, weights: Mapping[str, Array]) -> None:
        if not reading.is_paddle_layer(layer):
            raise OptionError(
                "The source was a file, so give write_back the paddle.nn.Layer to fill."
            )
        _assign({tensor.name: tensor for tensor in layer.state_dict().values()}, weights)


class LayerSource:
    """A live Paddle layer. Its weights go by their keys in `state_dict`, which last across runs."""

    def __init__(self, layer: Any, ends: tuple[str, ...], examples: Any, shapes: Any) -> None:
        from ipu_bridge.frontends.paddle.capture import held_in_eval_mode

        self._layer, self._ends = layer, ends
        self._resting = held_in_eval_mode(layer)  # as they are now, whenever it is captured again
        self.examples = named_examples(layer.forward, examples, shapes)
        self._keys = {tensor.name: key for key, tensor in reversed(layer.state_dict().items())}
        self._captured: dict[Any, ir.Model] = {}
        evaluated = self.graph_for(None, None, training=False)  # only this capture can be checked
        self.model = self.graph_for(None, None, training=True)
        graph = self.model.graph
        norms = [node for node in graph.all_nodes() if node.op_type == "BatchNormalization"]
        fixed = _statistics(node for node in norms if marks.GLOBAL_STATISTICS.get(node))
        for part in self._resting:
            if hasattr(part, "_variance"):
                fixed |= {self._keys.get(tensor.name) for tensor in (part._mean, part._variance)}
        self.frozen = tuple(key for key in graph.initializers if key in fixed)
        self.unused = tuple(
            self._keys.get(tensor.name, tensor.name)
            for tensor in layer.parameters()
            if not tensor.stop_gradient and self._keys.get(tensor.name) not in graph.initializers
        )
        read = {*graph.initializers, *evaluated.graph.initializers}
        for key, data in (marks.WRITTEN_BUFFERS.get(self.model) or {}).items():
            if key not in _statistics(norms) and (key in read or data.dtype.kind == "f"):
                raise OptionError(
                    f"The layer's forward changes the buffer {key!r}, and training here changes "
                    "only weights and BatchNorm's statistics. Pass that state as an input."
                )

    def require_plain(self, weights: Collection[str], optimizer: Optimizer) -> None:
        """Paddle's optimizers heed a parameter's own settings, which ours would pass over."""
        tensors = self._layer.state_dict()
        for name in weights:
            if name not in tensors:
                raise OptionError(
                    f"The export trains {name!r}, which is not in the layer's state_dict. Make it "
                    "a parameter, or remove the hook, such as weight_norm, that computes it."
                )
            if own := _own_setting(tensors[name], optimizer):
                raise OptionError(
                    f"The parameter {name!r} has its own {own[0]}, but one optimizer updates all "
                    f"weights alike. Freeze it, or set its {own[1]}."
                )

    def graph_for(self, examples: Any, shapes: Any, training: bool) -> ir.Model:
        from ipu_bridge.frontends.paddle.capture import capture

        if examples is None:
            own = self.examples.items()
            examples = {name: np.resize(x, (shapes or {}).get(name, x.shape)) for name, x in own}
        examples = named_examples(self._layer.forward, examples, None)
        key = (training, *((name, x.shape) for name, x in examples.items()))
        if key not in self._captured:
            model = capture(self._layer, examples, None, self._ends, training, self._resting)
            for value in list(model.graph.initializers.values()):
                value.name = self._keys.get(value.name, value.name)
            self._captured = {**dict(list(self._captured.items())[-3:]), key: model}
        return self._captured[key]

    def write_back(self, layer: Any, weights: Mapping[str, Array]) -> None:
        if layer is not None and not reading.is_paddle_layer(layer):
            raise OptionError(f"write_back takes a paddle.nn.Layer; got {type(layer).__name__}.")
        _assign((self._layer if layer is None else layer).state_dict(), weights)


def _statistics(norms: Iterable[ir.Node]) -> set[str | None]:
    return {value.name for node in norms for value in node.inputs[3:] if value}


def _own_setting(parameter: Any, optimizer: Optimizer) -> tuple[str, str] | None:
    """Its name, and how to undo it."""
    if getattr(parameter, "optimize_attr", {}).get("learning_rate", 1) != 1:
        return "learning rate", 'optimize_attr["learning_rate"] = 1.0'
    if (decay := getattr(parameter, "regularizer", None)) is not None:
        strength = getattr(decay, "_coeff", None)
        is_ours = type(decay).__name__ == "L2Decay" and strength == optimizer.weight_decay
        if strength != 0 if optimizer.kind == "adamw" else not is_ours:
            return "regularizer", "regularizer = None"
    if optimizer.max_grad_norm is not None and not getattr(parameter, "need_clip", True):
        return "need_clip", "need_clip = True"
    return None


def _assign(tensors: Mapping[str, Any], weights: Mapping[str, Array]) -> None:
    for name, array in weights.items():
        if name not in tensors or tuple(tensors[name].shape) != array.shape:
            raise OptionError(f"The layer has no parameter {name!r} of shape {array.shape}.")
    for name, array in weights.items():
        tensors[name].set_value(from_numpy_like(tensors[name])(array).astype(tensors[name].dtype))


def with_weights(model: ir.Model, weights: Mapping[str, Array]) -> ir.Model:
    trained = model.clone()
    for name, value in trained.graph.initializers.items():
        if name in weights and value.const_value is not None:
            value.const_value = ir.Tensor(
                weights[name].astype(value.const_value.dtype.numpy()), name=name
            )
    return trained
