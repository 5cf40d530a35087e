"""A translated graph in ONNX Runtime, some of whose inputs and results are variables."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence

import onnx_ir as ir

from ipu_bridge.base.dtypes import Array, DType
from ipu_bridge.dialect.binding import BoundSession
from ipu_bridge.dialect.values import constant, dtype
from ipu_bridge.dialect.wide import wide_operations
from ipu_bridge.errors import StoppedOnData
from ipu_bridge.executable.constants import SMALL_BYTES
from ipu_bridge.executable.ports import as_held
from ipu_bridge.runtime.simulator.constants import SharedConstants
from ipu_bridge.runtime.simulator.expansion import Expansions
from ipu_bridge.runtime.simulator.translation import Translation, device_error
from ipu_bridge.runtime.simulator.watch import Tripped, Watch

Feeds = dict[str, Array]


class SimulatedGraph:
    """It is written piece by piece, then loaded once, and then run."""

    def __init__(self, kind: type[Translation], watch: Watch) -> None:
        self.translation, self._watch = kind(watch), watch
        self.results: list[str] = []
        self.updates: dict[str, str] = {}  # for each variable that it replaces, the result
        self._reads: list[tuple[str, str, DType]] = []  # an input, its variable, and its dtype
        self._constants: Feeds = {}
        self._idle: set[ir.Node | None] = set()  # nodes whose work was done while loading
        self._bound: BoundSession | None = None

    def read_variable(self, name: str, value: ir.Value) -> None:
        self._reads.append((self.translation.input(value), name, dtype(value)))

    def share_constants(self, graph: ir.Graph, shared: SharedConstants | None) -> None:
        self._expand_weights(graph, shared)
        if shared is None:
            return
        for value in graph.initializers.values():
            is_idle = bool(self._idle) and self._idle.issuperset(value.consumers())
            if (data := constant(value)) is not None and data.nbytes > SMALL_BYTES and not is_idle:
                if name := self.translation.fed_transposed(value):
                    self._constants[name] = shared.transposed(value, data)
                else:
                    self._constants[self.translation.fed_constant(value)] = shared.of(data)

    def _expand_weights(self, graph: ir.Graph, shared: SharedConstants | None) -> None:
        expansions = Expansions(graph)
        self._idle = expansions.idle_nodes
        for weight in expansions.weights:
            data = expansions.computed(weight)
            if shared is None:
                self.translation.known(weight, data)
            elif name := self.translation.fed_transposed(weight):
                self._constants[name] = shared.of(data.T)
            else:
                self._constants[self.translation.fed_constant(weight)] = shared.of(data)

    def add(self, nodes: Iterable[ir.Node], are_gradients: bool = False) -> None:
        nodes = [node for node in nodes if node not in self._idle]
        self._watch.expect(nodes, are_gradients)
        for node in nodes:
            self.translation.node(node)

    def add_graph(self, graph: ir.Graph) -> None:
        """Add its nodes, and watch the integers that were narrowed in it."""
        self.translation.wide_operations = wide_operations(graph)
        self.add(graph)
        self.translation.watch_wide_operations(None)

    def load(self, in_place: Sequence[str] = ()) -> None:
        """`in_place` has the outputs that `run_into` is given arrays for."""
        self._own = len(self.results) + len(self.updates)
        self._wanted = [*self.results, *self.updates.values(), *self._watch.outputs()]
        try:
            self._session = self.translation.out.session() if self._wanted or in_place else None
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise device_error("load", error) from error

    def run(self, feeds: Feeds, variables: Mapping[str, Array]) -> tuple[list[Array], Feeds]:
        """The results, and the new values of the variables, which are not changed here."""
        for feed, name, element in self._reads:
            feeds[feed] = as_held(variables[name], element)
        return self._with_updates_apart(self.run_pure(feeds))

    def run_into(self, feeds: Feeds, targets: Feeds) -> tuple[list[Array], Feeds]:
        """As `run`, with the variables in `feeds`. Some outputs are written into `targets`."""
        if self._session is None:
            return [], {}
        try:
            if self._bound is None:
                self._bound = BoundSession(self._session, self._constants, self._wanted)
            results = self._bound.run(feeds, targets)
        except Exception as error:
            raise device_error("run", error) from error
        return self._with_updates_apart(self._reviewed(results))

    def _with_updates_apart(self, results: list[Array]) -> tuple[list[Array], Feeds]:
        own = len(self.results)
        return results[:own], dict(zip(self.updates, results[own:], strict=True))

    def run_pure(self, feeds: Feeds) -> list[Array]:
        """A run for which `feeds` has everything but the shared constants."""
        if self._session is None:
            return []
        if self._constants:
            feeds |= self._constants
        try:
            results = self._session.run(self._wanted, feeds)
        except Exception as error:
            raise device_error("run", error) from error
        return self._reviewed(results)

    def _reviewed(self, results: list[Array]) -> list[Array]:
        if len(results) > self._own:
            self._watch.review(results[self._own :])
            del results[self._own :]
        return results


class FallingBack:
    """Runs a graph without variables under a tripwire, and under a watch once that has tripped."""

    def __init__(self, quick: SimulatedGraph, watched: Callable[[], SimulatedGraph]) -> None:
        self._graph, self._watched = quick, watched
        self._is_quick, self._lock = True, threading.Lock()

    def run_pure(self, feeds: Feeds) -> list[Array]:
        if self._is_quick:
            try:
                return self._graph.run_pure(feeds)
            except (Tripped, StoppedOnData):  # an infinity can also make a bad index
                with self._lock:
                    if self._is_quick:
                        self._graph = self._watched()
                        self._is_quick = False
        return self._graph.run_pure(feeds)
