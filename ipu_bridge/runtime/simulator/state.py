"""Run a graph with state, copying neither what it only reads nor a cache that it writes into."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import onnx_ir as ir

from ipu_bridge.base.dtypes import Array, DType
from ipu_bridge.base.tensors import IArray
from ipu_bridge.dialect.state_updates import cache_write, is_unchanged
from ipu_bridge.dialect.values import constant, dims, dtype, operands
from ipu_bridge.executable.executable import Segment
from ipu_bridge.executable.ports import as_held
from ipu_bridge.interface.rows import joined, micro_batches
from ipu_bridge.runtime.indices import checks_every_index
from ipu_bridge.runtime.simulator.constants import SharedConstants
from ipu_bridge.runtime.simulator.graph import Feeds, SimulatedGraph
from ipu_bridge.runtime.simulator.state_translation import StateTranslation
from ipu_bridge.runtime.simulator.translation import held
from ipu_bridge.runtime.simulator.watch import Watch


class Variables:
    """A session's variables. A step may write into an array only while nobody else has seen it."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        # For an array in the form that steps take: the dtype that it stands for, and itself.
        self._prepared: dict[str, tuple[DType, Array]] = {}
        self._private: dict[str, Array] = {}

    def read(self, names: Collection[str]) -> dict[str, Array]:
        for name in names:
            self._private.pop(name, None)
        return {name: self.arrays[name] for name in names}

    def for_reading(self, name: str, element: DType) -> Array:
        """The variable as a graph of this dtype takes it. It is converted only once."""
        data, (known_element, known) = self.arrays[name], self._prepared.get(name, (None, None))
        if known is not data or known_element != element:
            data = held(as_held(data, element))
            self.replace(name, element, data)
        return data

    def for_writing(self, name: str, element: DType) -> Array:
        data = self.for_reading(name, element)
        if self._private.get(name) is not data:
            data = self._private[name] = data.copy()
            self.replace(name, element, data)
        return data

    def replace(self, name: str, element: DType, data: Array) -> None:
        self.arrays[name], self._prepared[name] = data, (element, data)


class StateStep:
    """The step of a segment that has state, and no weights that are trained."""

    def __init__(
        self, segment: Segment, variables: Variables, shared: SharedConstants | None, watch: Watch
    ) -> None:
        self._variables, self._count = variables, segment.micro_batches
        self._graph = graph = SimulatedGraph(StateTranslation, watch)
        translation = graph.translation
        assert isinstance(translation, StateTranslation)
        self._names = list(map(translation.input, segment.streamed_inputs))
        self._shapes = list(map(dims, segment.streamed_inputs))
        carried = segment.carried
        self._elements = {name: dtype(old) for name, (old, _) in carried.items()}
        self._inputs = {name: translation.state_input(old) for name, (old, _) in carried.items()}
        graph.share_constants(segment.model.graph, shared)
        graph.add_graph(segment.model.graph)
        graph.results += map(translation.output, segment.streamed_outputs)
        self._caches: dict[str, str] = {}  # for each, the output that is written into it
        may_write_early = _cannot_stop(segment)
        for name, (old, new) in carried.items():
            if may_write_early and (scatter := cache_write(old, new)):
                self._caches[name] = translation.state_output(scatter.outputs[0])
            elif not is_unchanged(old, new):
                graph.updates[name] = translation.state_output(new)
        translation.out.drops_unread_nodes = True
        graph.load(in_place=list(self._caches.values()))

    def __call__(self, inputs: Sequence[IArray]) -> list[Array]:
        """The state changes only if every micro-batch runs."""
        variables, results = self._variables, []
        state: Feeds = {}
        for name, element in self._elements.items():
            take = variables.for_writing if name in self._caches else variables.for_reading
            state[name] = take(name, element)
        caches = {output: state[name] for name, output in self._caches.items()}
        updated: Feeds = {}
        for arrays in micro_batches(inputs, self._shapes, self._count):
            feeds = dict(zip(self._names, arrays, strict=True))
            feeds |= {self._inputs[name]: data for name, data in (state | updated).items()}
            own, updated = self._graph.run_into(feeds, caches)
            results.append(own)
        for name, data in updated.items():
            variables.replace(name, self._elements[name], data)
        return results[0] if self._count == 1 else joined(results)


def _cannot_stop(segment: Segment) -> bool:
    """Whether a step that has passed the host's checks surely runs to its end."""
    return (
        segment.micro_batches == 1
        and checks_every_index(segment)
        and not any(map(_may_divide_by_zero, segment.model.graph))
    )


def _may_divide_by_zero(node: ir.Node) -> bool:
    if node.op_type not in ("Div", "Mod") or dtype(node.outputs[0]).kind == "f":
        return False
    divisor = constant(operands(node)[1])
    return divisor is None or not divisor.all()
