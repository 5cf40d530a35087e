"""The simulator's session, whose variables are arrays on the host."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.tensors import IArray
from ipu_bridge.dialect.values import dims
from ipu_bridge.executable.executable import Segment, weight_variable
from ipu_bridge.interface.rows import Step, joined, micro_batches
from ipu_bridge.runtime.simulator.constants import SharedConstants
from ipu_bridge.runtime.simulator.fused.translation import FusingTranslation, may_be_fused
from ipu_bridge.runtime.simulator.graph import FallingBack, SimulatedGraph
from ipu_bridge.runtime.simulator.state import StateStep, Variables
from ipu_bridge.runtime.simulator.stochastic import StochasticWatch
from ipu_bridge.runtime.simulator.training import TrainingStep
from ipu_bridge.runtime.simulator.training_translation import TrainingTranslation
from ipu_bridge.runtime.simulator.translation import Translation
from ipu_bridge.runtime.simulator.watch import Tripwire, Watch


class SimulatorSession:
    """See `runtime.session.Session`."""

    def __init__(self) -> None:
        self._variables = Variables()
        self._shared = SharedConstants()
        self._warnings: set[str] = set()  # each is given once, for all shapes

    def load(self, segment: Segment, shares_constants: bool) -> Step:
        shared = self._shared if shares_constants else None
        variables = self._variables.arrays
        if segment.gradients:
            kind = StochasticWatch if segment.gradients.recipe.stochastic_rounding else Watch
            return TrainingStep(segment, segment.gradients, variables, shared, kind(self._warnings))
        if segment.trained:
            return _step_with_variables(segment, variables, shared, Watch(self._warnings))
        if segment.state:
            return StateStep(segment, self._variables, shared, Watch(self._warnings))
        return _pure_step(segment, shared, self._warnings)

    def read(self, names: Collection[str]) -> dict[str, Array]:
        return self._variables.read(names)

    def write(self, values: Mapping[str, Array]) -> None:
        self._variables.arrays.update(values)

    def close(self) -> None:
        """There is no device to release."""


def _translation_for(segment: Segment) -> type[Translation]:
    if segment.trained:
        return TrainingTranslation
    return FusingTranslation if may_be_fused(segment) else Translation


def _loaded(
    segment: Segment, shared: SharedConstants | None, watch: Watch
) -> tuple[SimulatedGraph, list[str]]:
    """The graph, and the names of its streamed inputs, which do not depend on the watch."""
    trained, carried = segment.trained, segment.carried
    graph = SimulatedGraph(_translation_for(segment), watch)
    names = list(map(graph.translation.input, segment.streamed_inputs))
    for name, value in trained.items():
        graph.read_variable(weight_variable(name), value)
    for name, (value, _) in carried.items():
        graph.read_variable(name, value)
    graph.share_constants(segment.model.graph, shared)
    graph.add_graph(segment.model.graph)
    graph.results += map(graph.translation.output, segment.streamed_outputs)
    graph.updates = {name: graph.translation.output(new) for name, (_, new) in carried.items()}
    graph.load()
    return graph, names


def _pure_step(segment: Segment, shared: SharedConstants | None, warnings: set[str]) -> Step:
    tripwire = Tripwire(warnings)
    graph, names = _loaded(segment, shared, tripwire)
    run = graph.run_pure
    if tripwire.is_set:
        run = FallingBack(graph, lambda: _loaded(segment, shared, Watch(warnings))[0]).run_pure
    shapes, count = list(map(dims, segment.streamed_inputs)), segment.micro_batches

    def single_step(inputs: Sequence[IArray]) -> list[Array]:
        return run(dict(zip(names, map(IArray.numpy, inputs), strict=True)))

    def step(inputs: Sequence[IArray]) -> list[Array]:
        batches = micro_batches(inputs, shapes, count)
        return joined([run(dict(zip(names, arrays, strict=True))) for arrays in batches])

    return single_step if count == 1 else step


def _step_with_variables(
    segment: Segment, variables: dict[str, Array], shared: SharedConstants | None, watch: Watch
) -> Step:
    graph, names = _loaded(segment, shared, watch)
    shapes, count = list(map(dims, segment.streamed_inputs)), segment.micro_batches

    def step(inputs: Sequence[IArray]) -> list[Array]:
        """The state changes only if every micro-batch runs."""
        results, updated = [], dict[str, Array]()
        for arrays in micro_batches(inputs, shapes, count):
            feeds = dict(zip(names, arrays, strict=True))
            own, updated = graph.run(feeds, ChainMap(updated, variables) if updated else variables)
            results.append(own)
        variables.update(updated)
        return results[0] if count == 1 else joined(results)

    return step
