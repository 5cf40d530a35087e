"""What capturing a live Paddle layer and a live torch module have in common."""

from __future__ import annotations

import abc
import copy
import inspect
import logging
import sys
from collections.abc import Hashable, Mapping
from typing import Any, Self

import onnx_ir as ir

from ipu_bridge.base.checks import as_shape
from ipu_bridge.base.dtypes import Array, Dims
from ipu_bridge.dialect.traversal import reads
from ipu_bridge.errors import CompileError
from ipu_bridge.frontends.binding import Binding, bindings
from ipu_bridge.frontends.comparison import difference, varied
from ipu_bridge.frontends.eager import Eager, Run
from ipu_bridge.frontends.source import Carried, Source
from ipu_bridge.interface.arguments import by_input
from ipu_bridge.interface.convention import Convention
from ipu_bridge.interface.rows import repeated_to
from ipu_bridge.interface.signature import TensorSpec

_KEPT_CAPTURES = 4  # each holds a copy of the weights
_log = logging.getLogger("ipu_bridge")


def is_paddle_layer(given: Any) -> bool:
    return is_a(given, "paddle.nn", "Layer")


def is_torch_model(given: Any) -> bool:
    return is_a(given, "torch.nn", "Module") or is_a(given, "torch.export", "ExportedProgram")


def is_a(given: Any, module: str, class_name: str) -> bool:
    """A framework that was never imported has no objects, so it is not imported to ask."""
    return isinstance(given, getattr(sys.modules.get(module), class_name, ()))


class LiveSource(Source):
    """A model in memory. It is captured for each set of shapes, on its examples resized to them.

    The buffers that its forward updates are further inputs and outputs, after the model's own.
    """

    _is_trained = False

    def __init__(
        self, eager: Eager, signature: inspect.Signature, example_inputs: Any, input_shapes: Any
    ) -> None:
        self._eager, self._signature = eager, signature
        self._bind(example_inputs, input_shapes)

    def _bind(self, example_inputs: Any, input_shapes: Any) -> None:
        readings = bindings(self._signature, example_inputs, input_shapes)
        self._binding, run = self._first_that_runs(readings)
        self.convention = Convention(self._binding.arguments, run.keys)
        self._find_state(run)
        self._use(self._binding.examples, are_real=example_inputs is not None)
        if self._is_trained:  # all that it updates is written back
            return
        # State rules out free rows, replicas and the server, so it is kept only where it shows.
        unread = _unread_inputs(self.graph({}).graph, self.state) if self.state else set()
        if not unread.isdisjoint(self.state):
            self.state = {key: own for key, own in self.state.items() if key not in unread}
            self._use(self._binding.examples, are_real=example_inputs is not None)

    def _first_that_runs(self, readings: list[Binding]) -> tuple[Binding, Run]:
        failures = []
        for binding in readings:
            try:
                run = self._first_run(binding)
            except CompileError as error:
                failures.append(error)
                continue
            if failures:
                _log.warning(
                    "The model's forward fails with %s as keywords, so they are passed in order.",
                    list(binding.arguments),
                )
            return binding, run
        raise failures[0]

    def _first_run(self, binding: Binding) -> Run:
        return self._eager.run(binding, _probes(binding), state=None)

    def _find_state(self, run: Run) -> None:
        eager, binding = self._eager, self._binding
        if shared := run.written.keys() & binding.examples.keys():
            raise eager.refusal(
                f"its forward updates the buffer {shared.pop()!r}, which is also an input's name",
                "Rename one of them.",
            )
        self.state = {key: Carried(f"{key}/next", eager.value_of(key)) for key in run.written}
        if run.changed:
            examples = _probes(binding) | {key: own.initial for key, own in self.state.items()}
            # A cache gives the same results again, and state does not.
            first, second = (eager.run(binding, examples, self.state, calls) for calls in (1, 2))
            if difference(second.results, first.results, 1e-4):
                raise eager.refusal(
                    f"its forward sets {run.changed}, and its second call gives other results",
                    "Keep such state in a buffer of one shape and dtype, or pass it as an input.",
                )

    def _use(self, examples: Mapping[str, Array], are_real: bool) -> None:
        own = {name: x for name, x in examples.items() if name not in self.state}
        held = {key: carried.initial for key, carried in self.state.items()}
        self._arguments = own | held
        self.examples = self._arguments if are_real else {}
        self.example_shapes = {name: x.shape for name, x in self._arguments.items()}
        self.inputs = (
            *(TensorSpec(name, (None,) * x.ndim, x.dtype) for name, x in own.items()),
            *(TensorSpec(key, x.shape, x.dtype) for key, x in held.items()),
        )
        self._captures: dict[Hashable, ir.Model] = {}

    def with_examples(self, example_inputs: Any, input_shapes: Any) -> Self:
        other = copy.copy(self)
        if example_inputs is not None:
            other._bind(example_inputs, None)
        elif input_shapes:
            specs = {spec.name: spec for spec in self.inputs}
            given = by_input("input_shapes", specs, input_shapes).items()
            shapes = {name: as_shape(name, shape) for name, shape in given}
            other._use(self._resized(shapes), are_real=False)
        return other

    def graph(self, shapes: Mapping[str, Dims], training: bool = False) -> ir.Model:
        examples = self._resized(shapes)
        key = (training, *(x.shape for x in examples.values()))
        if key not in self._captures:
            captured = self._capture(examples, training)
            self._name_updates(captured.graph)
            self._captures = dict(list(self._captures.items())[1 - _KEPT_CAPTURES :])
            self._captures[key] = captured
        return self._captures[key]

    def output_shapes(self, shapes: Mapping[str, Dims]) -> list[Dims]:
        return [result.shape for result in self._run_eagerly(self._resized(shapes))]

    def _resized(self, shapes: Mapping[str, Dims]) -> dict[str, Array]:
        return {n: repeated_to(x, shapes.get(n, x.shape)) for n, x in self._arguments.items()}

    def _eager_in(self, training: bool) -> Eager:
        return self._eager

    def _run_eagerly(self, examples: Mapping[str, Array], training: bool = False) -> list[Array]:
        """The model's own results, and then its new state."""
        run = self._eager_in(training).run(self._binding, examples, self.state)
        if reshaped := self.state.keys() & run.changed:
            shapes = {name: examples[name].shape for name in self._binding.examples}
            raise self._eager.refusal(
                f"for inputs of {shapes}, its forward gives the buffer {reshaped.pop()!r} another "
                "shape or dtype",
                "A state keeps its shape: make the buffer for these inputs.",
            )
        return [*run.results, *(run.written.get(key, examples[key]) for key in self.state)]

    def _name_updates(self, graph: ir.Graph) -> None:
        for index, carried in enumerate(self.state.values(), len(graph.outputs) - len(self.state)):
            update = graph.outputs[index]
            named = ir.Value(name=carried.output, type=update.type, shape=update.shape)
            graph.append(ir.node("Identity", [update], outputs=[named], name=carried.output))
            graph.outputs[index] = named

    @abc.abstractmethod
    def _capture(self, examples: Mapping[str, Array], training: bool) -> ir.Model:
        """The graph for these examples, which in inference mode was compared with an eager run."""


def _probes(binding: Binding) -> dict[str, Array]:
    return {name: varied(example) for name, example in binding.examples.items()}


def _unread_inputs(graph: ir.Graph, state: Mapping[str, Carried]) -> set[str]:
    """The inputs that no output depends on, but for the updates of other such inputs."""
    updates = dict(zip(state, graph.outputs[-len(state) :], strict=True))
    pending, needed = list(graph.outputs[: -len(state)]), set()
    while pending:
        if (value := pending.pop()) not in needed:
            needed.add(value)
            if value.name in updates:
                pending.append(updates[value.name])
            if node := value.producer():
                pending += reads(node)
    return {value.name or "" for value in graph.inputs if value not in needed}
