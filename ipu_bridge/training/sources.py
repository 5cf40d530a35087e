"""The model being trained, as a source graph for any shapes and either mode."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from ipu_bridge import frontends
from ipu_bridge.dialect.values import Array
from ipu_bridge.errors import OptionError
from ipu_bridge.frontends.live import named_examples
from ipu_bridge.tensors import from_numpy_like


class FileSource:
    """A file, or ONNX in memory. One graph serves every shape that it allows, and both modes."""

    examples = None
    frozen: tuple[str, ...] = ()

    def __init__(self, source: Any, ends: tuple[str, ...]) -> None:
        self.model = frontends.read(source, ends=ends)
        tensors = (value.const_value for value in self.model.graph.initializers.values())
        if not any(t is not None and t.dtype.is_floating_point() for t in tensors):
            # Some exporters write weights as Constant nodes.
            LiftConstantsToInitializersPass(size_limit=2)(self.model)

    def graph_for(self, examples: Any, shapes: Any, training: bool) -> ir.Model:
        return self.model

    def write_back(self, layer: Any, weights: Mapping[str, Array]) -> None:
        if not frontends.is_paddle_layer(layer):
            raise OptionError(
                "The source was a file, so give write_back the paddle.nn.Layer to fill."
            )
        _assign({tensor.name: tensor for tensor in layer.state_dict().values()}, weights)


class LayerSource:
    """A live Paddle layer. Its weights go by their keys in `state_dict`, which last across runs."""

    def __init__(self, layer: Any, ends: tuple[str, ...], examples: Any, shapes: Any) -> None:
        self._layer, self._ends = layer, ends
        self.examples = named_examples(layer.forward, examples, shapes)
        self._keys = {tensor.name: key for key, tensor in reversed(layer.state_dict().items())}
        self._captured: dict[Any, ir.Model] = {}
        self.graph_for(None, None, training=False)  # only this capture can be checked
        self.model = self.graph_for(None, None, training=True)
        from ipu_bridge.frontends.paddle.capture import held_in_eval_mode

        norms, resting = (
            (p for p in layer.sublayers(True) if hasattr(p, "_variance")),
            held_in_eval_mode(layer),
        )
        fixed = (part for part in norms if part._use_global_stats or part in resting)
        keys = (
            self._keys.get(tensor.name) for part in fixed for tensor in (part._mean, part._variance)
        )
        self.frozen = tuple(key for key in keys if key in self.model.graph.initializers)

    def graph_for(self, examples: Any, shapes: Any, training: bool) -> ir.Model:
        from ipu_bridge.frontends.paddle.capture import capture

        if examples is None:
            own = self.examples.items()
            examples = {name: np.resize(x, (shapes or {}).get(name, x.shape)) for name, x in own}
        examples = named_examples(self._layer.forward, examples, None)
        key = (training, *((name, x.shape) for name, x in examples.items()))
        if key not in self._captured:
            model = capture(self._layer, examples, None, self._ends, training)
            for value in list(model.graph.initializers.values()):
                value.name = self._keys.get(value.name, value.name)
            self._captured = {**dict(list(self._captured.items())[-3:]), key: model}
        return self._captured[key]

    def write_back(self, layer: Any, weights: Mapping[str, Array]) -> None:
        _assign((layer or self._layer).state_dict(), weights)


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
