"""The simulator's session, whose variables are arrays on the host."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.tensors import IArray
from ipu_bridge.dialect.values import dims
from ipu_bridge.executable.executable import Segment, weight_variable
from ipu_bridge.interface.rows import Step, joined, micro_batches
from ipu_bridge.runtime.simulator.graph import SharedConstants, SimulatedGraph
from ipu_bridge.runtime.simulator.training import TrainingStep
from ipu_bridge.runtime.simulator.training_translation import TrainingTranslation
from ipu_bridge.runtime.simulator.translation import Translation


class SimulatorSession:
    """See `runtime.session.Session`."""

    def __init__(self) -> None:
        self._variables: dict[str, Array] = {}
        self._shared = SharedConstants()

    def load(self, segment: Segment, shares_constants: bool) -> Step:
        shared = self._shared if shares_constants else None
        if segment.gradients:
            return TrainingStep(segment, segment.gradients, self._variables, shared)
        return _inference_step(segment, self._variables, shared)

    def read(self, names: Collection[str]) -> dict[str, Array]:
        return {name: self._variables[name] for name in names}

    def write(self, values: Mapping[str, Array]) -> None:
        self._variables.update(values)

    def close(self) -> None:
        """There is no device to release."""


def _inference_step(
    segment: Segment, variables: dict[str, Array], shared: SharedConstants | None
) -> Step:
    trained, carried, count = segment.trained, segment.carried, segment.micro_batches
    graph = SimulatedGraph(TrainingTranslation() if trained else Translation())
    names = list(map(graph.translation.input, segment.streamed_inputs))
    shapes = list(map(dims, segment.streamed_inputs))
    for name, value in trained.items():
        graph.read_variable(weight_variable(name), value)
    for name, (value, _) in carried.items():
        graph.read_variable(name, value)
    graph.share_constants(segment.model.graph, shared)
    graph.add(segment.model.graph)
    graph.results += map(graph.translation.output, segment.streamed_outputs)
    graph.updates = {name: graph.translation.output(new) for name, (_, new) in carried.items()}
    graph.load()

    def pure_step(inputs: Sequence[IArray]) -> list[Array]:
        return graph.run_pure(dict(zip(names, map(IArray.numpy, inputs), strict=True)))

    def step(inputs: Sequence[IArray]) -> list[Array]:
        """The state changes only if every micro-batch runs."""
        results, updated = [], dict[str, Array]()
        for arrays in micro_batches(inputs, shapes, count):
            feeds = dict(zip(names, arrays, strict=True))
            own, updated = graph.run(feeds, ChainMap(updated, variables) if updated else variables)
            results.append(own)
        variables.update(updated)
        return results[0] if count == 1 else joined(results)

    return step if trained or carried or count > 1 else pure_step
