"""Training on the simulator.

A step is one run of one graph: forward, backward and update. When gradients are first summed, over
micro-batches or processes, the update is a second graph. Either way the results take the place of
the state without a copy, and only once they are known to be finite.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge._native import IArray
from ipu_bridge.base.collector import collection_paused
from ipu_bridge.base.dtypes import F32, Array
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.values import dims, new_value
from ipu_bridge.errors import TrainingError
from ipu_bridge.runtime.simulator.training_translation import TrainingTranslation
from ipu_bridge.runtime.simulator.translation import device_error
from ipu_bridge.training.backend import diverged
from ipu_bridge.training.graphs import Recipe, StepGraph
from ipu_bridge.training.processes import Processes
from ipu_bridge.training.state import State

Slot = tuple[str, int]  # a variable's name; 0 for its value, then its moments


class _Graph:
    """A graph for ONNX Runtime, some of whose inputs and results are parts of the state."""

    def __init__(self, variables: Mapping[str, ir.Value]) -> None:
        self.translation = TrainingTranslation()
        self.reads = {self.translation.input(value): (name, 0) for name, value in variables.items()}
        self.writes: list[Slot] = []
        self._results: list[str] = []

    def input(self, shape: Sequence[int]) -> tuple[ir.Value, str]:
        value = new_value(F32, shape)
        return value, self.translation.input(value)

    def add(self, nodes: Any) -> None:
        for node in nodes:
            self.translation.node(node)

    def give(self, value: ir.Value, slot: Slot | None = None) -> None:
        """Results without a slot come first."""
        self._results.append(self.translation.result(value))
        self.writes += [slot] if slot else []

    def load(self) -> None:
        try:
            self._session = self.translation.out.session()
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise device_error("load", error) from error

    def run(
        self, feeds: dict[str, Array], state: State, newer: Mapping[Slot, Array]
    ) -> tuple[list[Array], dict[Slot, Array]]:
        for key, slot in self.reads.items():
            feeds[key] = newer[slot] if slot in newer else state.tensors[slot[0]][slot[1]]
        try:
            results = self._session.run(self._results, feeds)
        except Exception as error:
            raise device_error("run", error) from error
        plain = len(results) - len(self.writes)
        return results[:plain], dict(zip(self.writes, results[plain:], strict=True))


class SimulatedStepper:
    @collection_paused()
    def __init__(self, step: StepGraph, recipe: Recipe, state: State, processes: Processes) -> None:
        self._recipe, self._state, self._processes = recipe, state, processes
        self._shapes, self._trains = (
            [dims(value) for value in step.graph.inputs],
            bool(step.backward),
        )
        self._count = recipe.accumulation * step.executable.options.replicas if self._trains else 1
        self._main = main = _Graph(step.variables)
        self._update: _Graph | None = None
        self._inputs = [main.translation.input(value) for value in step.graph.inputs]
        self._seed = main.translation.input(step.seed)
        main.add(step.graph)
        main.give(step.graph.outputs[0])
        if step.backward:
            main.add(step.backward.nodes)
            if self._count * processes.size == 1:
                self._add_update(main, step, step.gradients)
            else:
                self._add_separate_update(step)
            for variable, value in main.translation.updated.items():
                main.give(value, (marks.TRAINABLE.get(variable) or "", 0))
        main.load()

    def _add_separate_update(self, step: StepGraph) -> None:
        self._update = update = _Graph({name: step.variables[name] for name in step.gradients})
        sums = {name: update.input(dims(value)) for name, value in step.gradients.items()}
        self._sums = [key for _, key in sums.values()]
        for gradient in step.gradients.values():
            self._main.give(gradient)
        self._add_update(update, step, {name: value for name, (value, _) in sums.items()})
        update.load()

    def _add_update(self, graph: _Graph, step: StepGraph, sums: Mapping[str, ir.Value]) -> None:
        """Its first result is finite if all the gradients are."""
        g, optimizer = Builder(ir.Graph([], [], nodes=[])), self._recipe.optimizer
        scalars = [graph.input([]) for _ in optimizer.scalars(0)]
        self._scalars = [key for _, key in scalars]
        share = 1 / (self._recipe.loss_scale * self._count * self._processes.size)
        gradients = [value if share == 1 else g.mul(value, share) for value in sums.values()]
        totals = [g.reduce("ReduceSum", g.reshape(value, [-1]), [0]) for value in gradients]
        total, results = functools.reduce(g.add, totals), {}
        for name, gradient in zip(sums, optimizer.clipped(g, gradients), strict=True):
            own = [step.variables[name]]
            for index in range(1, 1 + optimizer.moments):
                moment, key = graph.input(dims(gradient))
                graph.reads[key] = (name, index)
                own.append(moment)
            updated = optimizer.update(g, gradient, own, [value for value, _ in scalars])
            results.update({(name, index): value for index, value in enumerate(updated)})
        graph.add(g.graph)
        graph.give(total)
        for slot, value in results.items():
            graph.give(value, slot)

    def step(self, inputs: Sequence[IArray]) -> float:
        state = self._state
        stacks = [
            x.numpy().reshape(self._count, *shape)
            for x, shape in zip(inputs, self._shapes, strict=True)
        ]
        if not self._trains:
            return float(self._micro_batch(stacks, 0, {}, {})[0][0])
        values = self._recipe.optimizer.scalars(state.steps)
        scalars = {
            key: np.array(value, F32) for key, value in zip(self._scalars, values, strict=True)
        }
        if self._update is None:
            (loss, total), new = self._micro_batch(stacks, 0, scalars, {})
        else:
            loss, sums, statistics = self._summed(stacks)
            (total,), new = self._update.run(
                scalars | dict(zip(self._sums, sums, strict=True)), state, {}
            )
            new |= statistics
        for what, number in (("loss", loss), ("gradient", total)):
            if not math.isfinite(number):
                raise TrainingError(diverged(what, state.steps, state.steps))
        for (name, index), array in new.items():
            state.tensors[name][index] = array
        state.steps += 1
        return float(loss)

    def _micro_batch(
        self,
        stacks: Sequence[Array],
        index: int,
        feeds: dict[str, Array],
        statistics: Mapping[Slot, Array],
    ) -> tuple[list[Array], dict[Slot, Array]]:
        state, place = self._state, self._processes.rank * self._count + index
        feeds.update(zip(self._inputs, (stack[index, ...] for stack in stacks), strict=True))
        feeds.update(self._main.translation.masks([state.seed, state.steps, place]))
        feeds[self._seed] = np.array(self._recipe.loss_scale, F32)
        return self._main.run(feeds, state, statistics)

    def _summed(self, stacks: Sequence[Array]) -> tuple[Array, list[Array], dict[Slot, Array]]:
        """The mean loss, the sums of the gradients, and the running statistics."""
        sums, statistics = self._micro_batch(stacks, 0, {}, {})
        for index in range(1, self._count):
            more, statistics = self._micro_batch(stacks, index, {}, statistics)
            sums = [np.asarray(a + b) for a, b in zip(sums, more, strict=True)]
        size, count = self._processes.size, len(sums)
        summed = self._processes.sum([*sums, *statistics.values()])
        means = {slot: array / size for slot, array in zip(statistics, summed[count:], strict=True)}
        return summed[0] / (self._count * size), summed[1:count], means

    def push(self) -> None:
        """It works on the state itself."""

    def pull(self) -> None:
        """It works on the state itself."""
