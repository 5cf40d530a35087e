"""Compile step graphs as shapes call for them, and keep the state where the work is."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ipu_bridge._native import IArray
from ipu_bridge.base.dtypes import F32, Array
from ipu_bridge.compilation import Compilation
from ipu_bridge.dialect.values import dtype
from ipu_bridge.errors import DeviceError, InputError
from ipu_bridge.interface.signature import Shapes
from ipu_bridge.lowering.specialize import chosen_outputs
from ipu_bridge.lowering.training import Training
from ipu_bridge.model import MAX_CACHED_SHAPES
from ipu_bridge.planner.report.text import warning
from ipu_bridge.runtime.batching import micro_batch_shapes
from ipu_bridge.runtime.devices import Device
from ipu_bridge.runtime.program import to_device
from ipu_bridge.training.backend import Stepper
from ipu_bridge.training.barriers import cut_off
from ipu_bridge.training.batches import checked_labels
from ipu_bridge.training.graphs import Recipe, StepGraph, step_graph
from ipu_bridge.training.popart import PopartStepper
from ipu_bridge.training.processes import processes
from ipu_bridge.training.simulated import SimulatedStepper
from ipu_bridge.training.sources import FileSource, LayerSource
from ipu_bridge.training.state import State
from ipu_bridge.training.variables import find_variables

_log = logging.getLogger("ipu_bridge")
_Key = tuple[Shapes, bool]  # of a micro-batch, and whether it is for training


class Engine:
    def __init__(
        self,
        source: FileSource | LayerSource,
        compilation: Compilation,
        recipe: Recipe,
        device: Device,
        frozen: Sequence[str],
        seed: int,
    ) -> None:
        self._source, self._compilation, self._recipe, self._device = (
            source,
            compilation,
            recipe,
            device,
        )
        self.count = recipe.accumulation * compilation.options.replicas
        self.shapes = compilation.static_shapes  # the latest trained with
        # What was only given as an example may change, at the cost of compiling again.
        self.specs = [
            replace(spec, shape=(None,) * len(spec.shape or ())) if source.examples else spec
            for spec in compilation.declared.values()
        ]
        weights, statistics = find_variables(source.model.graph, [*frozen, *source.frozen])
        loss = chosen_outputs(source.model.graph, compilation.options.outputs)[0]
        for name in cut_off(source.model.graph, loss, weights):
            del weights[name]
        source.require_plain(weights, recipe.optimizer)
        self._unreported = [*weights, *source.unused]  # until it is known which get a gradient
        tensors = {name: [np.array(data, F32)] for name, data in (weights | statistics).items()}
        for name in weights:
            tensors[name] += [np.zeros_like(tensors[name][0])] * recipe.optimizer.moments
        self._state = processes().from_first(lambda: State(recipe.optimizer.kind, seed, tensors))
        self._graphs: dict[_Key, StepGraph] = {}
        self._steppers: dict[_Key, Stepper] = {}
        self._active: Stepper | None = None
        self._closed = False

    @property
    def counters(self) -> State:
        """The state, whose tensors may be behind the device's."""
        return self._state

    def state(self) -> State:
        if self._active:
            self._active.pull()
        return self._state

    def restore(self, state: State) -> None:
        vars(self._state).update(vars(state))  # the steppers hold this object
        self._active = None

    def close(self) -> None:
        try:
            self.state()
        finally:
            self._active, self._steppers, self._closed = None, {}, True
            self._device.release()

    def micro_batch(self, inputs: Sequence[IArray], count: int) -> Shapes:
        options = replace(self._compilation.options, batches_per_step=count, replicas=1)
        shapes = micro_batch_shapes(self.specs, tuple(x.shape() for x in inputs), options)
        if any(0 in shape for shape in shapes):
            raise InputError(f"An input is empty: the shapes are {shapes}.")
        return shapes

    def graph(self, shapes: Shapes, training: bool) -> StepGraph:
        if (key := (shapes, training)) not in self._graphs:
            if (
                any(known == training for _, known in self._graphs)
                and self._device.kind != "simulator"
            ):
                _log.warning("Compiling again for the new shapes %s; that takes minutes.", shapes)
            compilation, names = self._compilation, [spec.name for spec in self.specs]
            by_name = dict(zip(names, shapes, strict=True))
            source = self._source.graph_for(None, by_name, training)
            how = Training(self._state.tensors.keys(), self._recipe.loss, evaluating=not training)
            found = step_graph(
                source, by_name, compilation.constants, compilation.options, self._recipe, how
            )
            if training:
                self._report_idle(found.gradients)
            if not found.executable.report.fits:
                _log.warning("%s", warning(found.executable.report))
            if len(self._graphs) >= MAX_CACHED_SHAPES:
                self._graphs.pop(oldest := next(iter(self._graphs)))
                self._steppers.pop(oldest, None)
            self._graphs[key] = found
        return self._graphs[key]

    def _report_idle(self, reached: Collection[str]) -> None:
        if idle := [name for name in self._unreported if name not in reached]:
            _log.warning(
                "%d weights get no gradient from the loss, and stay as they are: %s",
                len(idle),
                ", ".join(idle[:8]),
            )
        self._unreported = []

    def labels(self, given: Any, shapes: Shapes, training: bool, count: int) -> list[Array]:
        """None or one."""
        loss = self._recipe.loss
        if not loss.has_labels:
            if given is not None:
                raise InputError(
                    f"The loss is the model's own {loss.name!r}, so it takes no labels."
                )
            return []
        return [checked_labels(given, loss, self.graph(shapes, training).graph.inputs[-1], count)]

    def run(self, inputs: Sequence[IArray], shapes: Shapes, training: bool) -> float:
        if self._closed:
            raise DeviceError("The trainer is closed.")
        step, key = self.graph(shapes, training), (shapes, training)
        pairs = zip(inputs, step.graph.inputs, strict=True)
        converted = [to_device(x, value.name or "", dtype(value)) for x, value in pairs]
        if self._active is None or self._active is not self._steppers.get(key):
            self.state()  # before another engine takes the device
            self._active = None
            if key not in self._steppers:
                parts = (step, self._recipe, self._state, processes())
                simulated = self._device.kind == "simulator"
                self._steppers[key] = (
                    SimulatedStepper(*parts) if simulated else PopartStepper(*parts, self._device)
                )
            self._steppers[key].push()
            self._active = self._steppers[key]
        self.shapes = shapes if training else self.shapes
        return self._active.step(converted)
