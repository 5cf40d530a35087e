"""Training through PopART, which differentiates, sums over replicas, and mostly updates too."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.autodiff.recipe import Gradients, Recipe
from ipu_bridge.base.dtypes import F32, Array
from ipu_bridge.base.tensors import IArray
from ipu_bridge.errors import DeviceError, TrainingError
from ipu_bridge.executable.executable import SEED, STEPS, Segment, weight_variable
from ipu_bridge.interface.rows import joined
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
    """An engine whose run is `batches_per_step` updates, all with the same settings.

    It gives each update's mean loss over all processes, and then this process's kept outputs and
    gradients. Where PopART's optimizers fall short, the device only computes the gradients, and
    the simulator's update runs on the host.
    """

    def __init__(
        self, segment: Segment, gradients: Gradients, device: Device, variables: dict[str, Array]
    ) -> None:
        self._recipe = recipe = gradients.recipe
        self._snapshot_step = int(variables[STEPS])
        self._groups = list(recipe.optimizer.first)  # their settings, as the device has them
        settings, trained = self._settings(), segment.trained
        replicas = settings.get("global_replicas", segment.placement.replicas)
        self._summed_batches = recipe.accumulation * replicas
        weights = {name: trained[name] for name in gradients.by_weight}
        self._group_of = {v.name or "": recipe.optimizer.group_of[n] for n, v in weights.items()}
        self._host_update: Update | None = None
        if obstacle := optimizers.obstacle_to_updating(recipe.optimizer):
            _log.warning(
                "PopART cannot combine %s, so the host updates the weights, which cross to it and "
                "back in every step. AdamW and LAMB can clip on the IPU.",
                obstacle,
            )
            self._host_update = Update(recipe.optimizer, weights, -1 / self._summed_batches)
            settings["batches_per_step"] = 1
        if instances.are_several():
            instances.start_backend()
        kept = {f"Gradient___{weights[n].name}": weights[n] for n in recipe.kept_gradients}
        options = _session_options(recipe)
        super().__init__(segment, device, variables, self._optimizer(), options, kept, **settings)
        self._weights, self._counters = list(map(weight_variable, weights)), list[str]()
        if self._host_update is None:
            self._add_optimizer_state(weights)
        self._statistics, self._state = _statistics(segment), segment.state
        self._is_random = self._options.get("enableStochasticRounding") or any(
            node.op_type == "Dropout" for node in segment.model.graph
        )

    def _add_optimizer_state(self, weights: Mapping[str, ir.Value]) -> None:
        groups = self._recipe.optimizer
        for name, value in weights.items():
            for moment, prefix in enumerate(optimizers.moment_prefixes(groups), 1):
                self.tensors[weight_variable(name, moment)] = (f"{prefix}{value.name}", F32)
            if optimizers.counts_steps(groups):
                self._counters.append(f"Step___{value.name}")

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

    def _optimizer(self) -> optimizers.DeviceOptimizer:
        if self._host_update:
            return optimizers.leaving_gradients(self._recipe)
        return optimizers.updating(self._recipe, self._groups, self._group_of, self._summed_batches)

    def run(self, inputs: Sequence[IArray]) -> list[Array]:
        if self._host_update:
            return self._run_with_host(self._host_update, inputs)
        if (groups := list(self._recipe.optimizer.at(self._steps))) != self._groups:
            self._groups = groups
            self.driver.set_optimizer(self._optimizer().for_driver())
        updates = self.placement.batches_per_step
        results = self._run_on_device(inputs, updates)
        self._variables[STEPS] = np.array(self._steps + updates)
        processes().offer(self._snapshot)
        if self._steps - self._snapshot_step >= STEPS_PER_SNAPSHOT:
            self.pull()
        return results

    def _run_on_device(self, inputs: Sequence[IArray], updates: int) -> list[Array]:
        group = processes()
        # Afresh for each call, so that a resumed run draws the same. PopART advances it in a call.
        if self._is_random:
            seeds = np.random.SeedSequence([int(self._variables[SEED]), self._steps, group.rank])
            self.driver.set_seed(int(seeds.generate_state(1, np.uint64)[0]))
        local, *kept = super().run(inputs)
        losses = group.sum([local.reshape(updates, -1).mean(axis=1)])[0] / group.size
        if not (is_finite := np.isfinite(losses)).all():
            raise self._rolled_back("loss", good_updates=int(is_finite.argmin()))
        for gradients in kept[len(kept) - len(self._recipe.kept_gradients) :]:
            gradients /= self._recipe.loss_scale
        return [losses, *kept]

    def _run_with_host(self, update: Update, inputs: Sequence[IArray]) -> list[Array]:
        """The device runs once for each update, since the host comes between them."""
        updates, first_step, results = self.placement.batches_per_step, self._steps, []
        self._recipe.optimizer.at(first_step)  # bad settings are refused before the device runs
        for index in range(updates):
            own = [IArray(x.numpy().reshape(updates, -1)[index]) for x in inputs]
            results.append(self._run_on_device(own, 1))
            self._update_on_host(update, first_step)
        return results[0] if updates == 1 else joined(results)

    def push(self) -> None:
        super().push()
        self._snapshot_step = self._steps
        # Loading another engine lost this too.
        self.driver.set_optimizer(self._optimizer().for_driver())

    def pull(self) -> None:
        if self._snapshot_step != self._steps:
            processes().summon(self._snapshot)

    def _snapshot(self) -> None:
        arrays = self._from_device()
        # The model may mean an infinity in its own buffers, such as a minimum so far.
        if not all(np.isfinite(x).all() for name, x in arrays.items() if name not in self._state):
            raise self._rolled_back("gradient")
        self._variables.update(arrays)
        self._snapshot_step = self._steps

    def _update_on_host(self, update: Update, settings_step: int) -> None:
        arrays = self._from_device()
        total, new = update(
            [arrays[name] for name in self._weights], self._variables, settings_step
        )
        if not math.isfinite(total):
            raise self._rolled_back("gradient")
        new |= {name: arrays[name] for name in (*self._statistics, *self._state)}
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

    def _rolled_back(self, what: str, good_updates: int = 0) -> TrainingError:
        error = diverged(what, self._steps + good_updates, self._snapshot_step)
        self._variables[STEPS] = np.array(self._snapshot_step)
        self.push()
        return error


def _session_options(recipe: Recipe) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if recipe.stochastic_rounding:
        options["enableStochasticRounding"] = True
    if recipe.offload_optimizer_state:
        options["optimizerStateTensorLocationSettings.location.storage"] = "OffChip"
    return options


def _statistics(segment: Segment) -> list[str]:
    """The variables that hold BatchNorm's running means and variances."""
    norms = (node for node in segment.model.graph if node.op_type == "BatchNormalization")
    running = {value for node in norms for value in node.inputs[3:]}
    return [weight_variable(name) for name, value in segment.trained.items() if value in running]
