"""A `torch.nn.Module` as a source to train, with its tensors under their keys in `state_dict`."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import onnx_ir as ir
import torch

from ipu_bridge.base.dtypes import Array
from ipu_bridge.errors import OptionError
from ipu_bridge.frontends.eager import Run, as_array
from ipu_bridge.frontends.parameters import Parameter
from ipu_bridge.frontends.source import Counter
from ipu_bridge.frontends.torch.eager_module import EagerModule
from ipu_bridge.frontends.torch.eager_training import EagerTraining
from ipu_bridge.frontends.torch.module_source import ModuleSource
from ipu_bridge.frontends.torch.training_operators import mark_for_training


class TrainedModuleSource(ModuleSource):
    """Its training graph is the module in its own modes, and its other graph in eval mode."""

    _is_trained = True

    def __init__(self, given: Any, example_inputs: Any, input_shapes: Any) -> None:
        if not isinstance(given, torch.nn.Module):
            raise OptionError("An ExportedProgram cannot be trained. Give the module it came from.")
        self._evaluation = EagerModule(given)
        self._evaluation.drops_caches = True
        super().__init__(given, example_inputs, input_shapes)

    def _eager_of(self, module: Any) -> EagerModule:
        self._training = EagerTraining(module)
        return self._training

    def _eager_in(self, training: bool) -> EagerModule:
        return self._training if training else self._evaluation

    def with_examples(self, example_inputs: Any, input_shapes: Any) -> Self:
        """Other examples are for inference, so the module need not be able to train on them."""
        other = copy.copy(self)
        other._eager = self._evaluation
        return super(TrainedModuleSource, other).with_examples(example_inputs, input_shapes)

    def _find_state(self, run: Run) -> None:
        eager = self._training
        if self._eager is not eager:  # it has other examples, and the state that was trained
            return
        weights = dict(eager.model.named_parameters(remove_duplicate=False))
        if written := sorted(weights.keys() & run.written.keys()):
            raise eager.refusal(
                f"its forward overwrites the parameter {written[0]!r}",
                "Compute a new tensor from it, as torch.nn.utils.parametrize does.",
            )
        if shared := sorted(_tensors(eager.model).keys() & self._binding.examples.keys()):
            raise eager.refusal(
                f"{shared[0]!r} names both an input and one of its tensors", "Rename one of them."
            )
        eager.statistics = eager.watch.statistics()
        eager.counters, self.counters = eager.watch.counters() & run.written.keys(), {}
        for key in sorted(eager.counters):
            initial = eager.value_of(key)
            self.counters[key] = Counter(initial, int(np.max(run.written[key] - initial)))
        # A layer that is held under several names has its buffers under the first.
        own = dict(eager.model.named_buffers()).keys() - eager.statistics - self.counters.keys()
        super()._find_state(
            replace(run, written={k: x for k, x in run.written.items() if k in own})
        )

    def _capture(self, examples: Mapping[str, Array], training: bool) -> ir.Model:
        model = super()._capture(examples, training)
        if training:
            mark_for_training(model)
        return model

    @functools.cached_property
    def parameters(self) -> Mapping[str, Parameter]:
        eager, stored = self._training, self.graph({}, training=True).graph.initializers
        found = {}
        for key, value in stored.items():
            if value.const_value is not None and value.const_value.dtype.is_floating_point():
                kind: Literal["learnt", "statistic", "frozen"] = "frozen"
                if key in eager.learnt:
                    kind = "learnt"
                elif key in eager.statistics:
                    kind = "statistic"
                found[key] = Parameter(kind, value.const_value.numpy())
        for key, weight in eager.model.named_parameters():
            if key not in stored or not stored[key].uses():
                found[key] = Parameter(
                    "unused" if key in eager.learnt else "frozen", as_array(weight)
                )
        return found

    def names_of(self, tensors: Iterable[Any]) -> list[str]:
        keys = {id(weight): key for key, weight in self._eager.model.named_parameters()}
        given = list(tensors)
        for tensor in given:
            if id(tensor) not in keys:
                raise OptionError(
                    f"The optimizer has a tensor of shape {tuple(tensor.shape)} that is not a "
                    "parameter of the module. Make it from this module's parameters()."
                )
        return [keys[id(tensor)] for tensor in given]

    def write_back(self, weights: Mapping[str, Array], target: Any) -> None:
        """All are checked before any is written. Each stays the object that an optimizer holds."""
        if target is not None and not isinstance(target, torch.nn.Module):
            raise OptionError(f"write_back takes a torch.nn.Module; got {type(target).__name__}.")
        tensors = _tensors(self._eager.model if target is None else target)
        for key, array in weights.items():
            if key not in tensors or tuple(tensors[key].shape) != array.shape:
                raise OptionError(f"The module has no tensor {key!r} of shape {array.shape}.")
        for key, array in weights.items():
            self._eager._overwrite(tensors[key], array)


def _tensors(module: Any) -> dict[str, Any]:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    return parameters | dict(module.named_buffers(remove_duplicate=False))
