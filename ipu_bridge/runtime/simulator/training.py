"""Training on the simulator.

An update is one run of one graph: forward, backward and optimizer. When gradients are first summed,
over micro-batches or processes, the optimizer is a second graph. Either way the results take the
place of the variables without a copy, and only once they are known to be finite.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ipu_bridge.autodiff.recipe import Gradients
from ipu_bridge.base.dtypes import F32, Array
from ipu_bridge.base.tensors import IArray
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.values import dims
from ipu_bridge.executable.executable import SEED, STEPS, Segment, weight_variable
from ipu_bridge.interface.rows import joined, micro_batches
from ipu_bridge.runtime.processes import processes
from ipu_bridge.runtime.session import diverged
from ipu_bridge.runtime.simulator.constants import SharedConstants
from ipu_bridge.runtime.simulator.graph import Feeds
from ipu_bridge.runtime.simulator.update import TrainingGraph, Update, Variables
from ipu_bridge.runtime.simulator.watch import Watch


class _Run(NamedTuple):
    """What the graph gave for a micro-batch, or for all those of an update."""

    loss: Array
    rest: list[Array]  # the gradients, or a number that is finite if they all are
    shown: list[list[Array]]  # for each micro-batch, the kept outputs and gradients
    new: Variables


class TrainingStep:
    """One call's updates of the variables.

    It gives each update's mean loss over all micro-batches and processes, and then the outputs and
    gradients that the recipe keeps.
    """

    def __init__(
        self,
        segment: Segment,
        gradients: Gradients,
        variables: Variables,
        shared: SharedConstants | None,
        watch: Watch,
    ) -> None:
        graph, weights, recipe = segment.model.graph, segment.trained, gradients.recipe
        self._recipe, self._variables, self._placement = recipe, variables, segment.placement
        self._shapes = list(map(dims, segment.streamed_inputs))
        self._count = recipe.accumulation * segment.placement.replicas  # of one update
        self._main = main = TrainingGraph(weights, watch)
        self._update: Update | None = None
        self._inputs = list(map(main.translation.input, segment.streamed_inputs))
        self._seed = main.translation.input(gradients.seed)
        for name, (value, _) in segment.carried.items():
            main.read_variable(name, value)
        main.share_constants(graph, shared)
        main.add_graph(graph)
        main.add(gradients.backward.nodes, are_gradients=True)
        loss, *outputs = segment.streamed_outputs
        main.results += map(main.translation.output, outputs)
        main.give([*(gradients.by_weight[name] for name in recipe.kept_gradients), loss])
        self._outputs, self._shown = len(outputs), len(outputs) + len(recipe.kept_gradients)
        summed_batches = self._count * processes().size
        share = 1 / (recipe.loss_scale * summed_batches)
        if summed_batches == 1:
            main.add_update(recipe.optimizer, gradients.by_weight, share)
        else:
            main.give(gradients.by_weight.values())
            reached = {name: weights[name] for name in gradients.by_weight}
            self._update = Update(recipe.optimizer, reached, share)
        for statistic, value in main.translation.updated.items():
            main.replace_variable(weight_variable(marks.TRAINABLE.get(statistic) or ""), value)
        for name, (_, value) in segment.carried.items():
            main.updates[name] = main.translation.output(value)
        main.load()

    def __call__(self, inputs: Sequence[IArray]) -> list[Array]:
        count, first_step = self._count, int(self._variables[STEPS])
        batches = micro_batches(inputs, self._shapes, count * self._placement.batches_per_step)
        losses, shown = [], []
        for start in range(0, len(batches), count):
            run = self._updated(batches[start : start + count], first_step)
            losses.append(run.loss)
            shown += run.shown
        return [np.array(losses, F32).ravel(), *(shown[0] if len(shown) == 1 else joined(shown))]

    def _updated(self, batches: Sequence[Sequence[Array]], first_step: int) -> _Run:
        """As on an IPU, the settings of a call's first step hold for all its updates."""
        steps = int(self._variables[STEPS])
        if self._update is None:
            scalars = self._main.optimizer_feeds(steps, first_step)
            run = self._micro_batch(batches[0], 0, scalars, {})
            total, new = run.rest[0], run.new
        else:
            run = self._summed(batches)
            total, new = self._update(run.rest, self._variables, first_step)
            new |= run.new
        for what, number in (("loss", run.loss), ("gradient", total)):
            if not math.isfinite(number):
                raise diverged(what, steps, steps)
        self._variables.update(new | {STEPS: np.array(steps + 1)})
        return run

    def _micro_batch(
        self, inputs: Sequence[Array], index: int, feeds: Feeds, earlier: Variables
    ) -> _Run:
        """`earlier` has the statistics and buffers that the update's micro-batches have changed."""
        variables, place = self._variables, processes().rank * self._count + index
        feeds.update(zip(self._inputs, inputs, strict=True))
        feeds.update(
            self._main.translation.masks([int(variables[SEED]), int(variables[STEPS]), place])
        )
        feeds[self._seed] = scale = np.array(self._recipe.loss_scale, F32)
        results, new = self._main.run(feeds, ChainMap(earlier, variables) if earlier else variables)
        gradients = [np.asarray(x / scale) for x in results[self._outputs : self._shown]]
        loss, *rest = results[self._shown :]
        return _Run(loss, rest, [[*results[: self._outputs], *gradients]], new)

    def _summed(self, batches: Sequence[Sequence[Array]]) -> _Run:
        """The mean loss, the sums of the gradients, and the running statistics.

        As on an IPU, micro-batches go to the replicas in turn, and a process keeps the statistics
        of its first replica.
        """
        first = self._micro_batch(batches[0], 0, {}, {})
        sums, shown, kept = [first.loss, *first.rest], first.shown, first.new
        for index in range(1, self._count):
            run = self._micro_batch(batches[index], index, {}, kept)
            if index % self._placement.replicas == 0:
                kept = run.new
            sums = [np.asarray(a + b) for a, b in zip(sums, [run.loss, *run.rest], strict=True)]
            shown += run.shown
        size, count = processes().size, len(sums)
        if size > 1:  # then there are no buffers, which might be integers
            summed = processes().sum([*sums, *kept.values()])
            sums, kept = (
                summed[:count],
                {n: x / size for n, x in zip(kept, summed[count:], strict=True)},
            )
        return _Run(sums[0] / (self._count * size), sums[1:], shown, kept)
