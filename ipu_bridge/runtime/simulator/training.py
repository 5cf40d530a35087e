"""Training on the simulator.

A step is one run of one graph: forward, backward and update. When gradients are first summed, over
micro-batches or processes, the update is a second graph. Either way the results take the place of
the variables without a copy, and only once they are known to be finite.
"""

from __future__ import annotations

import functools
import math
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.autodiff.optimizers import Optimizer
from ipu_bridge.autodiff.recipe import Gradients
from ipu_bridge.base.dtypes import F32, Array
from ipu_bridge.base.tensors import IArray
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.values import dims, new_value
from ipu_bridge.executable.executable import SEED, STEPS, Segment, weight_variable
from ipu_bridge.interface.rows import micro_batches
from ipu_bridge.runtime.processes import processes
from ipu_bridge.runtime.session import diverged
from ipu_bridge.runtime.simulator.graph import Feeds, SharedConstants, SimulatedGraph
from ipu_bridge.runtime.simulator.training_translation import TrainingTranslation
from ipu_bridge.runtime.simulator.watch import Watch

Variables = dict[str, Array]


class _TrainingGraph(SimulatedGraph):
    """A graph that reads trained weights from the variables, and gives its results in float32."""

    translation: TrainingTranslation

    def __init__(self, weights: Mapping[str, ir.Value], watch: Watch) -> None:
        super().__init__(TrainingTranslation, watch)
        self._weights = weights
        for name, value in weights.items():
            self.read_variable(weight_variable(name), value)

    def new_input(self, shape: Sequence[int]) -> tuple[ir.Value, str]:
        value = new_value(F32, shape)
        return value, self.translation.input(value)

    def give(self, values: Iterable[ir.Value]) -> None:
        self.results += map(self.translation.result, values)

    def replace_variable(self, name: str, value: ir.Value) -> None:
        self.updates[name] = self.translation.result(value)

    def add_update(self, optimizer: Optimizer, sums: Mapping[str, ir.Value], share: float) -> None:
        """Add the optimizer, and a result that is finite if all the gradients are.

        `share` times one of the `sums` is the mean gradient, without the loss scale.
        """
        g = Builder(ir.Graph([], [], nodes=[]))
        scalars = [self.new_input([]) for _ in optimizer.scalars(0)]
        self._optimizer, self._scalars = optimizer, [feed for _, feed in scalars]
        gradients = [value if share == 1 else g.mul(value, share) for value in sums.values()]
        totals = [g.reduce("ReduceSum", g.reshape(value, [-1]), [0]) for value in gradients]
        total, results = functools.reduce(g.add, totals), {}
        for name, gradient in zip(sums, optimizer.clipped(g, gradients), strict=True):
            own = [self._weights[name]]
            for moment in range(1, 1 + optimizer.moments):
                own.append(new_value(F32, dims(gradient)))
                self.read_variable(weight_variable(name, moment), own[-1])
            updated = optimizer.update(g, gradient, own, [value for value, _ in scalars])
            results.update({weight_variable(name, i): value for i, value in enumerate(updated)})
        self.add(g.graph)
        self.give([total])
        for variable, value in results.items():
            self.replace_variable(variable, value)

    def optimizer_feeds(self, steps: int) -> Feeds:
        values = self._optimizer.scalars(steps)
        return {feed: np.array(x, F32) for feed, x in zip(self._scalars, values, strict=True)}


class Update:
    """The optimizer as a graph of its own, for gradients that were summed elsewhere."""

    def __init__(self, optimizer: Optimizer, weights: Mapping[str, ir.Value], share: float) -> None:
        self._graph = graph = _TrainingGraph(weights, Watch(set()))
        sums = {name: graph.new_input(dims(value)) for name, value in weights.items()}
        self._sums = [feed for _, feed in sums.values()]
        graph.add_update(optimizer, {name: value for name, (value, _) in sums.items()}, share)
        graph.load()

    def __call__(self, sums: Sequence[Array], variables: Variables) -> tuple[Array, Variables]:
        """A number that is finite if all the gradients are, and the new weights and moments."""
        feeds = self._graph.optimizer_feeds(int(variables[STEPS]))
        feeds.update(zip(self._sums, sums, strict=True))
        (total,), new = self._graph.run(feeds, variables)
        return total, new


class TrainingStep:
    """One update of the variables. It gives the mean loss over all micro-batches and processes."""

    def __init__(
        self,
        segment: Segment,
        gradients: Gradients,
        variables: Variables,
        shared: SharedConstants | None,
        watch: Watch,
    ) -> None:
        graph, weights = segment.model.graph, segment.trained
        self._recipe, self._variables = gradients.recipe, variables
        self._shapes, self._count = list(map(dims, graph.inputs)), segment.micro_batches
        self._replicas = segment.placement.replicas
        self._main = main = _TrainingGraph(weights, watch)
        self._update: Update | None = None
        self._inputs = list(map(main.translation.input, graph.inputs))
        self._seed = main.translation.input(gradients.seed)
        main.share_constants(graph, shared)
        main.add_graph(graph)
        main.add(gradients.backward.nodes, are_gradients=True)
        main.give(graph.outputs)
        optimizer, summed_batches = self._recipe.optimizer, self._count * processes().size
        share = 1 / (self._recipe.loss_scale * summed_batches)
        if summed_batches == 1:
            main.add_update(optimizer, gradients.by_weight, share)
        else:
            main.give(gradients.by_weight.values())
            reached = {name: weights[name] for name in gradients.by_weight}
            self._update = Update(optimizer, reached, share)
        for statistic, value in main.translation.updated.items():
            main.replace_variable(weight_variable(marks.TRAINABLE.get(statistic) or ""), value)
        main.load()

    def __call__(self, inputs: Sequence[IArray]) -> list[Array]:
        steps, batches = (
            int(self._variables[STEPS]),
            micro_batches(inputs, self._shapes, self._count),
        )
        if self._update is None:
            scalars = self._main.optimizer_feeds(steps)
            (loss, total), new = self._micro_batch(batches[0], 0, scalars, {})
        else:
            loss, sums, statistics = self._summed(batches)
            total, new = self._update(sums, self._variables)
            new |= statistics
        for what, number in (("loss", loss), ("gradient", total)):
            if not math.isfinite(number):
                raise diverged(what, steps, steps)
        self._variables.update(new | {STEPS: np.array(steps + 1)})
        return [np.asarray(loss)]

    def _micro_batch(
        self, inputs: Sequence[Array], index: int, feeds: Feeds, statistics: Variables
    ) -> tuple[list[Array], Variables]:
        """`statistics` are those that the step's earlier micro-batches have updated."""
        variables, place = self._variables, processes().rank * self._count + index
        feeds.update(zip(self._inputs, inputs, strict=True))
        feeds.update(
            self._main.translation.masks([int(variables[SEED]), int(variables[STEPS]), place])
        )
        feeds[self._seed] = np.array(self._recipe.loss_scale, F32)
        return self._main.run(feeds, ChainMap(statistics, variables) if statistics else variables)

    def _summed(self, batches: Sequence[Sequence[Array]]) -> tuple[Array, list[Array], Variables]:
        """The mean loss, the sums of the gradients, and the running statistics.

        As on an IPU, micro-batches go to the replicas in turn, and a process keeps the statistics
        of its first replica.
        """
        sums, statistics = self._micro_batch(batches[0], 0, {}, {})
        for index in range(1, self._count):
            more, updated = self._micro_batch(batches[index], index, {}, statistics)
            if index % self._replicas == 0:
                statistics = updated
            sums = [np.asarray(a + b) for a, b in zip(sums, more, strict=True)]
        size, count = processes().size, len(sums)
        summed = processes().sum([*sums, *statistics.values()])
        means = {name: array / size for name, array in zip(statistics, summed[count:], strict=True)}
        return summed[0] / (self._count * size), summed[1:count], means
