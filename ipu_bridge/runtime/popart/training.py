"""Training through PopART, which differentiates, updates and sums over replicas by itself."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ipu_bridge.autodiff.recipe import Gradients
from ipu_bridge.base.dtypes import F32, Array
from ipu_bridge.base.tensors import IArray
from ipu_bridge.errors import DeviceError, TrainingError
from ipu_bridge.executable.executable import SEED, STEPS, Segment, weight_variable
from ipu_bridge.runtime.devices import Device
from ipu_bridge.runtime.popart import sdk
from ipu_bridge.runtime.popart.engine import Engine
from ipu_bridge.runtime.processes import processes
from ipu_bridge.runtime.session import diverged

# The device has updated its weights by the time a loss is seen to be bad. So they are copied to
# the host this often, to have whole ones to go back to.
STEPS_PER_SNAPSHOT = 100


class TrainingEngine(Engine):
    """An engine whose run is one update. It gives the mean loss over all processes."""

    def __init__(
        self, segment: Segment, gradients: Gradients, device: Device, variables: dict[str, Array]
    ) -> None:
        self._recipe, optimizer = gradients.recipe, gradients.recipe.optimizer
        self._snapshot_step = int(variables[STEPS])
        self._rate = optimizer.rate_at(self._snapshot_step)
        super().__init__(segment, device, variables, self._optimizer(), **self._settings())
        weights = segment.trained
        tensors = {name: weights[name].name for name in gradients.by_weight}
        for moment in range(1, 1 + optimizer.moments):
            for name, tensor in tensors.items():
                self.tensors[weight_variable(name, moment)] = (f"Accl{moment}___{tensor}", F32)
        self._counters = [f"Step___{t}" for t in tensors.values() if optimizer.kind != "sgd"]
        self._is_random = any(node.op_type == "Dropout" for node in segment.model.graph)

    @property
    def _steps(self) -> int:
        return int(self._variables[STEPS])

    def _settings(self) -> dict[str, Any]:
        settings = {"accumulation": self._recipe.accumulation, "recompute": self._recipe.recompute}
        launch = sdk.poprun()
        if launch is None and processes().size > 1:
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

    def run(self, inputs: Sequence[IArray]) -> list[Array]:
        steps, group = self._steps, processes()
        if (rate := self._recipe.optimizer.rate_at(steps)) != self._rate:
            self._rate = rate
            self.driver.set_optimizer(self._optimizer())
        if self._is_random:  # afresh for each step, so that a resumed run draws the same
            seeds = np.random.SeedSequence([int(self._variables[SEED]), steps, group.rank])
            self.driver.set_seed(int(seeds.generate_state(1, np.uint64)[0]))
        local = np.asarray(super().run(inputs)[0].mean())
        loss = np.asarray(group.sum([local])[0] / group.size)
        if not math.isfinite(loss):
            raise self._rolled_back("loss")
        self._variables[STEPS] = np.array(steps + 1)
        if steps + 1 - self._snapshot_step >= STEPS_PER_SNAPSHOT:
            self.pull()
        return [loss]

    def push(self) -> None:
        super().push()
        self._snapshot_step = self._steps
        self.driver.set_optimizer(self._optimizer())  # loading another engine lost this too

    def pull(self) -> None:
        if self._snapshot_step != self._steps:
            arrays = self._from_device()
            if not all(np.isfinite(array).all() for array in arrays.values()):
                raise self._rolled_back("gradient")
            self._variables.update(arrays)
            self._snapshot_step = self._steps

    def _for_device(self) -> dict[str, Array]:
        return super()._for_device() | dict.fromkeys(self._counters, np.array(self._steps, F32))

    def _rolled_back(self, what: str) -> TrainingError:
        error = diverged(what, self._steps, self._snapshot_step)
        self._variables[STEPS] = np.array(self._snapshot_step)
        self.push()
        return error
