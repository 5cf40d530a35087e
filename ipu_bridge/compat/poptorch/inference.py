"""Compile a model for inference, with weights that can be replaced."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnxruntime
import torch
from torch.nn import functional

from ipu_bridge.api.compiling import compile
from ipu_bridge.api.model import Model
from ipu_bridge.base.dtypes import Array
from ipu_bridge.compat.poptorch.engine import Engine
from ipu_bridge.compat.poptorch.forward import Captured, FlatModule, Forward
from ipu_bridge.compat.poptorch.options import Options
from ipu_bridge.compat.poptorch.weights import differing, read_weights
from ipu_bridge.frontends.reading import open_source
from ipu_bridge.frontends.torch.training_forms import TrainingForms
from ipu_bridge.runtime.runner import Runner

_DROPPING = {
    functional.dropout,
    functional.dropout1d,
    functional.dropout2d,
    functional.dropout3d,
    functional.multi_head_attention_forward,
}
# A model may be left in training mode or compute its loss, and the exporter gets these wrong.
_AS_IN_TRAINING = {functional.batch_norm, functional.instance_norm, functional.cross_entropy}
_RATE_POSITION = 4  # among the arguments of scaled_dot_product_attention


class _InferenceForms(TrainingForms):
    """PopART removes Dropout from every graph that it does not train, whatever the model's mode."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func in _AS_IN_TRAINING:
            return super().__torch_function__(func, types, args, kwargs)
        if func in _DROPPING:
            kwargs["training"] = False
        elif func is functional.scaled_dot_product_attention:
            kwargs.pop("dropout_p", None)
            if len(args) > _RATE_POSITION:
                args = (*args[:_RATE_POSITION], 0.0, *args[_RATE_POSITION + 1 :])
        return func(*args, **kwargs)


class _Exported(FlatModule):
    """It takes the weights after the inputs, so that the export folds none into another.

    Its last results are the new values of those that forward writes to.
    """

    def __init__(self, forward: Forward, names: Sequence[str]) -> None:
        super().__init__(forward)
        self._weight_names = tuple(names)

    def _forms(self) -> _InferenceForms:
        """This sets attributes of the model, which each run restores."""
        model = self._users_forward.model
        for part in model.modules():
            if isinstance(part, torch.nn.RNNBase):
                part.dropout = 0.0
        return _InferenceForms(model, statistics=(), counters=())

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        forward, count = self._users_forward, len(tensors) - len(self._weight_names)
        weights = dict(zip(self._weight_names, tensors[count:], strict=True))
        weights |= {name: weights[name].clone() for name in forward.written_weights}
        _, outputs = forward.run(tensors[:count], weights, self._forms)
        updates = [weights[name].clone() for name in forward.written_weights]
        return (*(outputs or [torch.zeros(1)]), *updates)  # a graph needs an output


class Inference(Engine):
    """Weights that forward writes to are the model's state, and the others its constants."""

    def __init__(self, forward: Forward, options: Options) -> None:
        super().__init__(forward, options, training=False)
        self._seed = options.random_seed if options.exists("random_seed") else None
        self._keywords.pop("seed", None)
        weights = read_weights(forward.model)
        examples = {**forward.examples, **weights}
        self._source = open_source(_Exported(forward, list(weights)), examples)
        state = {name: weights.pop(name) for name in forward.written_weights}
        self._constants = weights
        self._model = self._compiled(weights, state)

    @property
    def runner(self) -> Runner:
        return self._model._runner

    def run(self, inputs: Mapping[str, torch.Tensor]) -> Sequence[Array]:
        return list(self._model.run(inputs).values())

    def read(self) -> dict[str, Array]:
        return self._model.read_state()

    def write(self, weights: Mapping[str, Array]) -> None:
        state = {name: weights.get(name, old) for name, old in self.read().items()}
        constants = {name: weights.get(name, old) for name, old in self._constants.items()}
        if differing(self._constants, constants):
            self.detach()
            model = self._compiled(constants, state)
            self.close()
            self._model, self._constants = model, constants
        elif state:
            self._model.write_state(state)

    def _compiled(self, constants: Mapping[str, Array], state: Mapping[str, Array]) -> Model:
        first_update = len(self._source.graph({}).graph.outputs) - len(state)
        model = compile(
            Captured(self._source),
            constant_inputs=constants,
            state={name: index for index, name in enumerate(state, first_update)},
            initial_state=state,
            **self._keywords,
        )
        if self._seed is not None and model.report().on_host:
            # Random numbers are drawn on the host, by kernels that take this seed when they load.
            onnxruntime.set_seed(self._seed % 2**31)
        model._compile_for_device()
        return model
