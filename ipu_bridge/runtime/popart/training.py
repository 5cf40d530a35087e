"""Training through PopART, which differentiates, sums over replicas, and mostly updates too."""

from __future__ import annotations

import logging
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
from ipu_bridge.runtime.popart import instances, optimizers, sdk
from ipu_bridge.runtime.popart.engine import Engine
from ipu_bridge.runtime.processes import processes
from ipu_bridge.runtime.session import diverged
from ipu_bridge.runtime.simulator.update import Update

# The device has updated its weights by the time a loss is seen to be bad. So they are copied to
# the host this often, to have whole ones to go back to.
STEPS_PER_SNAPSHOT = 100
_log = logging.getLogger("ipu_bridge")


class TrainingEngine(Engine):
    """An engine whose run is one update. It gives the mean loss over all processes.

    Where PopART would clip the wrong tensor, the device only computes the gradients, and the
    simulator's update runs on the host.
    """

    def __init__(
        self, segment: Segment, gradients: Gradients, device: Device, variables: dict[str, Array]
    ) -> None:
        self._recipe, optimizer = gradients.recipe, gradients.recipe.optimizer
        self._snapshot_step = int(variables[STEPS])
        self._rate = optimizer.at(self._snapshot_step)[0].rate_at(0)
        settings = self._settings()
        replicas = settings.get("global_replicas", segment.placement.replicas)
        self._summed_batches = self._recipe.accumulation * replicas
        weights = {name: segment.trained[name] for name in gradients.by_weight}
        self._host_update: Update | None = None
        if not optimizers.device_can_update(optimizer):
            _log.warning(
                "PopART cannot combine max_grad_norm with momentum or with Adam's weight_decay, so "
                "the host updates the weights, which cross to it and back in every step. AdamW "
                "clips on the IPU."
            )
            self._host_update = Update(optimizer, weights, -1 / self._summed_batches)
        if instances.are_several():
            instances.start_backend()
        super().__init__(segment, device, variables, self._optimizer(), **settings)
        self._weights, self._counters = list(map(weight_variable, weights)), list[str]()
        if self._host_update is None:
            for name, value in weights.items():
                for moment in range(1, 1 + optimizer.moments):
                    tensor = f"Accl{moment}___{value.name}"
                    self.tensors[weight_variable(name, moment)] = (tensor, F32)
                if optimizer.kind != "sgd":
                    self._counters.append(f"Step___{value.name}")
        self._statistics = _statistics(segment)
        self._is_random = any(node.op_type == "Dropout" for node in segment.model.graph)

    @property
    def _steps(self) -> int:
        return int(self._variables[STEPS])

    def abandon(self) -> tuple[set[str], str]:
        self._variables[STEPS] = np.array(self._snapshot_step)
        return set(), f"The weights are as they were after step {self._snapshot_step}."

    def _settings(self) -> dict[str, Any]:
        settings = {"accumulation": self._recipe.accumulation, "recompute": self._recipe.recompute}
        launch = sdk.poprun()
        if launch is None and processes().size > 1:
            raise DeviceError(
                "On IPUs, start several processes with poprun, which assigns the devices."
            )
        if launch and instances.are_several():
            settings |= {
                "global_replicas": launch.total_replicas,
                "replica_offset": launch.replica_offset,
            }
        return settings

    def _optimizer(self) -> Any:
        if self._host_update:
            return optimizers.leaving_gradients(self._recipe)
        return optimizers.updating(self._recipe, self._rate, self._summed_batches)

    def run(self, inputs: Sequence[IArray]) -> list[Array]:
        steps, group = self._steps, processes()
        rate = self._recipe.optimizer.at(steps)[0].rate_at(0)
        if rate != self._rate and self._host_update is None:
            self._rate = rate
            self.driver.set_optimizer(self._optimizer())
        if self._is_random:  # afresh for each step, so that a resumed run draws the same
            seeds = np.random.SeedSequence([int(self._variables[SEED]), steps, group.rank])
            self.driver.set_seed(int(seeds.generate_state(1, np.uint64)[0]))
        local = np.asarray(super().run(inputs)[0].mean())
        loss = np.asarray(group.sum([local])[0] / group.size)
        if not math.isfinite(loss):
            raise self._rolled_back("loss")
        if self._host_update:
            self._update_on_host(self._host_update)
            return [loss]
        self._variables[STEPS] = np.array(steps + 1)
        group.offer(self._snapshot)
        if steps + 1 - self._snapshot_step >= STEPS_PER_SNAPSHOT:
            self.pull()
        return [loss]

    def push(self) -> None:
        super().push()
        self._snapshot_step = self._steps
        self.driver.set_optimizer(self._optimizer())  # loading another engine lost this too

    def pull(self) -> None:
        if self._snapshot_step != self._steps:
            processes().summon(self._snapshot)

    def _snapshot(self) -> None:
        arrays = self._from_device()
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise self._rolled_back("gradient")
        self._variables.update(arrays)
        self._snapshot_step = self._steps

    def _update_on_host(self, update: Update) -> None:
        arrays = self._from_device()
        total, new = update([arrays[name] for name in self._weights], self._variables, self._steps)
        if not math.isfinite(total):
            raise self._rolled_back("gradient")
        new |= {name: arrays[name] for name in self._statistics}
        self._variables.update(new | {STEPS: np.array(self._steps + 1)})
        self.push()

    def _for_device(self) -> dict[str, Array]:
        return super()._for_device() | dict.fromkeys(self._counters, np.array(self._steps, F32))

    def _from_device(self) -> dict[str, Array]:
        """PopART never averages running statistics, so each process has read its own."""
        arrays, group = super()._from_device(), processes()
        if self._statistics:
            sums = group.sum([arrays[name] for name in self._statistics])
            arrays |= {n: x / group.size for n, x in zip(self._statistics, sums, strict=True)}
        return arrays

    def _rolled_back(self, what: str) -> TrainingError:
        error = diverged(what, self._steps, self._snapshot_step)
        self._variables[STEPS] = np.array(self._snapshot_step)
        self.push()
        return error


def _statistics(segment: Segment) -> list[str]:
    """The variables that hold BatchNorm's running means and variances."""
    norms = (node for node in segment.model.graph if node.op_type == "BatchNormalization")
    running = {value for node in norms for value in node.inputs[3:]}
    return [weight_variable(name) for name, value in segment.trained.items() if value in running]
