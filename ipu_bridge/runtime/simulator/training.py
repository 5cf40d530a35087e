"""Training on the simulator.

A step is one run of one graph: forward, backward and update. When gradients are first summed, over
micro-batches or processes, the update is a second graph. Either way the results take the place of
the variables without a copy, and only once they are known to be finite.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Sequence

import numpy as np

from ipu_bridge.autodiff.recipe import Gradients
from ipu_bridge.base.dtypes import F32, Array
from ipu_bridge.base.tensors import IArray
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.values import dims
from ipu_bridge.executable.executable import SEED, STEPS, Segment, weight_variable
from ipu_bridge.interface.rows import micro_batches
from ipu_bridge.runtime.processes import processes
from ipu_bridge.runtime.session import diverged
from ipu_bridge.runtime.simulator.graph import Feeds, SharedConstants
from ipu_bridge.runtime.simulator.update import TrainingGraph, Update, Variables
from ipu_bridge.runtime.simulator.watch import Watch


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
        self._main = main = TrainingGraph(weights, watch)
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
