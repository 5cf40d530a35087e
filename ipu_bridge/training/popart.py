"""Training through PopART, which differentiates, updates and sums over replicas by itself.

It has been run only against a test double.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ipu_bridge._native import IArray
from ipu_bridge.base.dtypes import F32, Array
from ipu_bridge.errors import DeviceError, TrainingError
from ipu_bridge.runtime import sdk
from ipu_bridge.runtime.devices import Device
from ipu_bridge.runtime.popart import PopartSession, wrapped
from ipu_bridge.training.backend import diverged
from ipu_bridge.training.graphs import Recipe, StepGraph
from ipu_bridge.training.processes import Processes
from ipu_bridge.training.state import State

# The device has updated its weights by the time a loss is seen to be bad. So they are copied to
# the host this often, to have whole ones to go back to.
STEPS_PER_SNAPSHOT = 100


class PopartStepper:
    def __init__(
        self, step: StepGraph, recipe: Recipe, state: State, processes: Processes, device: Device
    ) -> None:
        self._recipe, self._state, self._processes = recipe, state, processes
        self._trains, self._pulled_at = step.backward is not None, state.steps
        self._rate = recipe.optimizer.rate_at(state.steps)
        self._slots = {value.name: (name, 0) for name, value in step.variables.items()}
        trained = {step.variables[name].name: name for name in step.gradients}
        for index in range(1, 1 + recipe.optimizer.moments):
            self._slots |= {f"Accl{index}___{key}": (name, index) for key, name in trained.items()}
        self._counters = [f"Step___{key}" for key in trained if recipe.optimizer.kind != "sgd"]
        self._is_random = any(node.op_type == "Dropout" for node in step.graph)
        if self._trains:
            self._session = PopartSession(
                step.executable, device, self._optimizer(), **self._settings()
            )
        else:
            self._session = PopartSession(step.executable, device, constant_weights=False)
        self._driver = self._session.driver_session

    def _settings(self) -> dict[str, Any]:
        settings = {"accumulation": self._recipe.accumulation, "recompute": self._recipe.recompute}
        launch = sdk.poprun()
        if launch is None and self._processes.size > 1:
            raise DeviceError(
                "On IPUs, start several processes with poprun, which assigns the devices."
            )
        if launch and launch.total_replicas > launch.local_replicas:
            settings |= {
                "global_replicas": launch.total_replicas,
                "replica_offset": launch.replica_offset,
            }
        return settings

    def _optimizer(self) -> Any:
        optimizer = self._recipe.optimizer
        fixed = {
            **optimizer.popart_values(),
            "defaultWeightDecay": optimizer.weight_decay,
            "lossScaling": self._recipe.loss_scale,
        }
        values = {key: (float(value), True) for key, value in fixed.items()}
        values["defaultLearningRate"] = (self._rate, False)
        return sdk.driver().OptimizerSettings(optimizer.kind, values, optimizer.max_grad_norm)

    def step(self, inputs: Sequence[IArray]) -> float:
        state = self._state
        if not self._trains:
            return float(self._session.run(inputs)[0])
        if (rate := self._recipe.optimizer.rate_at(state.steps)) != self._rate:
            self._rate = rate
            self._driver.set_optimizer(self._optimizer())
        if self._is_random:  # afresh for each step, so that a resumed run draws the same
            seeds = np.random.SeedSequence([state.seed, state.steps, self._processes.rank])
            self._driver.set_seed(int(seeds.generate_state(1, np.uint64)[0]))
        local = np.asarray(self._session.run(inputs)[0].mean())
        loss = float(self._processes.sum([local])[0]) / self._processes.size
        if not math.isfinite(loss):
            raise self._rolled_back("loss")
        state.steps += 1
        if state.steps - self._pulled_at >= STEPS_PER_SNAPSHOT:
            self.pull()
        return loss

    def _rolled_back(self, what: str) -> TrainingError:
        message = diverged(what, self._state.steps, self._pulled_at)
        self._state.steps = self._pulled_at
        self.push()
        return TrainingError(message)

    def _arrays(self) -> dict[Any, Array]:
        return {key: self._state.tensors[name][index] for key, (name, index) in self._slots.items()}

    def push(self) -> None:
        counters = dict.fromkeys(self._counters, np.array(self._state.steps, F32))
        self._driver.write_weights(wrapped(self._arrays() | counters))
        self._pulled_at = self._state.steps
        if self._trains:  # loading another session's engine lost these too
            self._driver.set_optimizer(self._optimizer())

    def pull(self) -> None:
        if not self._trains or self._pulled_at == self._state.steps:
            return
        arrays = {key: np.empty(array.shape, F32) for key, array in self._arrays().items()}
        self._driver.read_weights(wrapped(arrays))
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise self._rolled_back("gradient")
        for key, (name, index) in self._slots.items():
            self._state.tensors[name][index] = arrays[key]
        self._pulled_at = self._state.steps
