"""Compile a model for training, and move its weights and its optimizer's state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ipu_bridge.autodiff.optimizers import Groups
from ipu_bridge.base.dtypes import F32, Array
from ipu_bridge.compat.poptorch import anchors
from ipu_bridge.compat.poptorch.engine import Engine
from ipu_bridge.compat.poptorch.enums import ReductionType
from ipu_bridge.compat.poptorch.errors import Error
from ipu_bridge.compat.poptorch.forward import Captured, FlatModule, Forward
from ipu_bridge.compat.poptorch.optimizer_settings import Settings
from ipu_bridge.compat.poptorch.options import Options
from ipu_bridge.compat.poptorch.weights import differing, read_weights
from ipu_bridge.executable.executable import TRAIN
from ipu_bridge.frontends.derived import WithWeights
from ipu_bridge.frontends.reading import open_source
from ipu_bridge.runtime.processes import processes
from ipu_bridge.runtime.runner import Runner
from ipu_bridge.training.checkpoint import Checkpoint
from ipu_bridge.training.trainer import Trainer


class _Exported(FlatModule):
    """Its first result is the final loss, times a factor."""

    def __init__(self, forward: Forward, factor: int) -> None:
        super().__init__(forward)
        self._loss_factor = factor
        for hooks in ("_backward_hooks", "_backward_pre_hooks"):  # so that they are refused
            self.__dict__[hooks] = getattr(forward.model, hooks)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        trace, outputs = self._users_forward.run(tensors, {})
        loss = trace.final_loss(outputs[: len(self._users_forward.result_shapes)]).float()
        return (loss if self._loss_factor == 1 else loss * self._loss_factor, *outputs)


class Training(Engine):
    """A trainer, which is made anew from the same export when a part of its graph must change."""

    def __init__(self, forward: Forward, options: Options, settings: Settings) -> None:
        super().__init__(forward, options, training=True)
        accumulation = options.Training.gradient_accumulation
        self._keywords |= {
            "gradient_accumulation": accumulation,
            "keep_gradients": anchors.anchored_gradients(options),
        }
        # A trainer takes the mean of the gradients, of which their sum is a multiple.
        is_sum = options.Training.accumulation_and_replication_reduction_type == ReductionType.Sum
        count = accumulation * options.replication_factor * processes().size
        self._factor = count if is_sum else 1
        self._source = open_source(
            _Exported(forward, self._factor), forward.examples, training=True
        )
        self.settings = settings
        self._counter_offsets: dict[str, Array] = {}
        self._trainer = self._new_trainer(settings, {})
        self.changing = frozenset(self._trainer.weights)  # the weights that a step changes
        weights = read_weights(forward.model)
        self._constants = {name: weights[name] for name in weights.keys() - self.changing}

    @property
    def runner(self) -> Runner:
        return self._trainer._runner

    @property
    def trained(self) -> Sequence[str]:
        """The weights that the optimizer updates."""
        return self._trainer._selection.weights

    @property
    def groups(self) -> Groups:
        return self._trainer._recipe.optimizer

    def run(self, inputs: Mapping[str, torch.Tensor]) -> Sequence[Array]:
        self._trainer.step(inputs)
        return list(self._trainer.outputs.values())[1:]

    def latest_losses(self) -> Array:
        return next(iter(self._trainer.outputs.values())) / self._factor

    def latest_gradients(self, name: str) -> Array:
        return self._trainer.gradients[name] / self._factor

    def read(self) -> dict[str, Array]:
        weights = self._trainer.weights
        return weights | {name: weights[name] + x for name, x in self._counter_offsets.items()}

    def write(self, weights: Mapping[str, Array]) -> None:
        constants = {name: weights.get(name, old) for name, old in self._constants.items()}
        if differing(self._constants, constants):
            self._replace_trainer(self.settings, constants)
        now = self.checkpoint()
        tensors = {
            name: (np.array(weights.get(name, value), F32), *moments)
            for name, (value, *moments) in now.tensors.items()
        }
        buffers = {n: np.array(weights.get(n, x), x.dtype) for n, x in now.buffers.items()}
        self.restore(replace(now, tensors=tensors, buffers=buffers), weights)

    def checkpoint(self) -> Checkpoint:
        return self._trainer._variables.checkpoint()

    def restore(self, checkpoint: Checkpoint, counters: Mapping[str, Array] | None = None) -> None:
        """A trainer derives counters from the optimizer's steps, but here they are set apart."""
        if not self._source.counters:
            self._trainer._variables.restore(checkpoint)
            return
        wanted = self.read() | dict(counters or {})
        self._trainer._variables.restore(checkpoint)
        derived = self._trainer.weights
        self._counter_offsets = {n: wanted[n] - derived[n] for n in self._source.counters}

    def random_state(self) -> list[int]:
        now = self.checkpoint()
        return [now.seed, now.steps]

    def set_random_state(self, state: Sequence[int]) -> None:
        now = self.checkpoint()
        if list(state[1:]) not in ([], [now.steps]):
            raise Error(
                f"rng_state is a seed and the number of updates so far, which is {now.steps}; got "
                f"{list(state)}. Load the optimizer's state of that time first, or give [seed]."
            )
        self.restore(replace(now, seed=state[0]))

    def set_optimizer(self, settings: Settings) -> None:
        """The moments stay, as they do in PopTorch."""
        if not self.settings.take_over(settings, self.groups):
            self._replace_trainer(settings, self._constants)

    def _new_trainer(self, settings: Settings, constants: Mapping[str, Array]) -> Trainer:
        source = self._source
        if constants:
            source = WithWeights(source, constants)
            source.parameters = self._source.parameters  # a graph does not say which are learnt
        keywords: dict[str, Any] = {"loss_scale": settings.loss_scale, **self._keywords}
        trainer = Trainer(
            Captured(source),
            loss="output",
            optimizer=settings.optimizer,
            keep_outputs=True,
            **keywords,
        )
        # A program that calls `compile` expects the device's compiler to run now.
        trainer._runner.step(TRAIN, trainer._current().signature.input_shapes)
        return trainer

    def _replace_trainer(self, settings: Settings, constants: Mapping[str, Array]) -> None:
        old = self.checkpoint()
        self.detach()
        trainer = self._new_trainer(settings, constants)
        start = trainer._variables.checkpoint()
        first = start.tensors
        if start.optimizer != old.optimizer or first.keys() != old.tensors.keys():
            raise Error(
                f"The model is already compiled for {old.optimizer}, and the new optimizer is of "
                "another kind or has other parameters. Call destroy() first."
            )
        # An optimizer may have gained or lost a moment, as SGD does with its momentum.
        tensors = {n: (*x, *first[n][len(x) :])[: len(first[n])] for n, x in old.tensors.items()}
        trainer._variables.restore(replace(old, tensors=tensors))
        self.close()
        self._trainer, self.settings, self._constants = trainer, settings, dict(constants)
