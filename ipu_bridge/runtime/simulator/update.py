"""The optimizer's update on the simulator: in a training graph, or as a graph of its own."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.autodiff.optimizers import Groups
from ipu_bridge.base.dtypes import F32, Array
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.values import dims, new_value
from ipu_bridge.executable.executable import STEPS, weight_variable
from ipu_bridge.runtime.simulator.graph import Feeds, SimulatedGraph
from ipu_bridge.runtime.simulator.training_translation import TrainingTranslation
from ipu_bridge.runtime.simulator.watch import Watch

Variables = dict[str, Array]


class TrainingGraph(SimulatedGraph):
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

    def add_update(self, groups: Groups, sums: Mapping[str, ir.Value], share: float) -> None:
        """Add the optimizer, and a result that is finite if all the gradients are.

        `share` times one of the `sums` is the mean gradient, without the loss scale.
        """
        g = Builder(ir.Graph([], [], nodes=[]))
        gradients = [value if share == 1 else g.mul(value, share) for value in sums.values()]
        totals = [g.reduce("ReduceSum", g.reshape(value, [-1]), [0]) for value in gradients]
        total = functools.reduce(g.add, totals)
        self._groups = groups
        self._gradients = dict(zip(sums, groups.first[0].clipped(g, gradients), strict=True))
        self.add(g.graph)
        self.give([total])
        # For each weight, itself and its moments; for each group, the inputs of its scalars.
        self._states = {name: [self._weights[name]] for name in sums}
        self._scalars: list[dict[str, tuple[ir.Value, str]]] = [{} for _ in groups.first]
        for name, state in self._states.items():
            for moment in range(1, 1 + groups.moments):
                state.append(new_value(F32, dims(state[0])))
                self.read_variable(weight_variable(name, moment), state[-1])
        for group, settings in enumerate(groups.first):
            self._add_group(group, settings.scalars(0))

    def optimizer_feeds(self, steps: int, settings_step: int) -> Feeds:
        """If a term that was left out is needed now, the graph is first loaded again with it."""
        feeds, is_outgrown = {}, False
        for group, settings in enumerate(self._groups.at(settings_step)):
            needed, inputs = settings.scalars(steps), self._scalars[group]
            values = {**settings.optional_scalars, **needed}
            if not needed.keys() <= inputs.keys():
                self._add_group(group, values)
                is_outgrown = True
            feeds.update({feed: np.array(values[key], F32) for key, (_, feed) in inputs.items()})
        if is_outgrown:
            self.load()
        return feeds

    def _add_group(self, group: int, scalar_names: Iterable[str]) -> None:
        """Update the group's weights with these scalars, in place of any earlier update."""
        g, inputs = Builder(ir.Graph([], [], nodes=[])), self._scalars[group]
        inputs.update({key: self.new_input([]) for key in scalar_names if key not in inputs})
        scalars = {key: value for key, (value, _) in inputs.items()}
        settings, results = self._groups.first[group], {}
        for name, gradient in self._gradients.items():
            if self._groups.group_of[name] == group:
                updated = settings.update(g, gradient, self._states[name], scalars)
                results.update({weight_variable(name, i): value for i, value in enumerate(updated)})
        self.add(g.graph)
        # Only elementwise arithmetic reads the new moments, so they need no copy to be outputs.
        self.updates.update({name: self.translation.output(x) for name, x in results.items()})


class Update:
    """The optimizer as a graph of its own, for gradients that were summed elsewhere."""

    def __init__(self, groups: Groups, weights: Mapping[str, ir.Value], share: float) -> None:
        self._graph = graph = TrainingGraph(weights, Watch(set()))
        sums = {name: graph.new_input(dims(value)) for name, value in weights.items()}
        self._sums = [feed for _, feed in sums.values()]
        graph.add_update(groups, {name: value for name, (value, _) in sums.items()}, share)
        graph.load()

    def __call__(
        self, sums: Sequence[Array], variables: Variables, settings_step: int
    ) -> tuple[Array, Variables]:
        """A number that is finite if all the gradients are, and the new weights and moments."""
        feeds = self._graph.optimizer_feeds(int(variables[STEPS]), settings_step)
        feeds.update(zip(self._sums, sums, strict=True))
        (total,), new = self._graph.run(feeds, variables)
        return total, new
