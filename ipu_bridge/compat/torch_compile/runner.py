"""Run the calls of one traced graph, compiling it for each set of weights and shapes."""

from __future__ import annotations

import itertools
import logging
import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from ipu_bridge.api.compiling import compile
from ipu_bridge.api.model import Model
from ipu_bridge.base.tensors import from_numpy_like
from ipu_bridge.compat.torch_compile.dynamo import USE_A_TRAINER
from ipu_bridge.compat.torch_compile.layout import laid_out
from ipu_bridge.compat.torch_compile.module import TracedModule, written_arguments
from ipu_bridge.compat.torch_compile.options import BackendOptions
from ipu_bridge.compat.torch_compile.padding import Places, padding_fault
from ipu_bridge.compat.torch_compile.traced import TracedGraph, number_in
from ipu_bridge.compat.torch_compile.weights import fingerprint
from ipu_bridge.errors import InputError, TrainingError

_KEPT_MODELS = 8  # for one graph and its weights; each holds a copy of them
_COMPILES_BEFORE_WARNING = 3
_log = logging.getLogger("ipu_bridge")


@dataclass(eq=False)
class CompiledGraph:
    """A model that `torch.compile` has made, and the number of calls that it has run."""

    model: Model
    calls: int = 0


_serial_numbers = itertools.count()
_in_use: weakref.WeakValueDictionary[int, CompiledGraph] = weakref.WeakValueDictionary()


def compiled_graphs() -> list[CompiledGraph]:
    """The models that `torch.compile` is using, the oldest first."""
    return list(_in_use.values())


@dataclass
class _Instance:
    """What is compiled for one module's weights. Dynamo gives a class's instances one graph."""

    fingerprints: dict[int, Hashable]
    references: list[Any]  # weak ones, which drop this when a parameter is freed
    graphs: dict[Hashable, CompiledGraph] = field(default_factory=dict)  # the latest used last
    unpaddable: set[Hashable] = field(default_factory=set)

    def close(self) -> None:
        while self.graphs:
            self.graphs.popitem()[1].model.close()


class GraphRunner:
    """It owns the compiled models of one graph. Calls from several threads take turns."""

    def __init__(self, graph: TracedGraph, options: BackendOptions) -> None:
        self._graph, self._options = graph, options
        self._written: list[int] | None = None  # the arguments that change in place
        # The tensors that are sent with each call. `compile` takes a bucketed size from the first.
        self._inputs = sorted(graph.data, key=self._fixed_bucket_axes)
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._compiles = 0
        self._as_tensor = from_numpy_like(torch.zeros(()))
        self._lock = threading.Lock()

    def run(self, *arguments: Any) -> tuple[Any, ...]:
        graph = self._graph
        with self._lock, torch.no_grad():
            computed = self._computed(arguments)
        if any(spec.requires_grad for spec in graph.computed):
            sources = [arguments[position] for position in graph.input_sizes]
            with torch.enable_grad():
                computed = _WithoutBackward.apply(graph, computed, *sources)
        results = graph.results(arguments, computed)
        if graph.final_grad_mode is not None:
            torch.set_grad_enabled(graph.final_grad_mode)
        return results

    def _computed(self, arguments: Sequence[Any]) -> list[Any]:
        """Run the device's part, and update the tensors that the graph writes to."""
        graph = self._graph
        if self._written is None:
            self._written = written_arguments(graph, arguments)
            self._inputs += [p for p in self._written if p not in self._inputs]
        if not graph.computed and not self._written:
            return []
        self._require_own_memory(arguments, self._written)
        compiled = self._compiled(self._instance(arguments), arguments)
        inputs = {graph.names[position]: arguments[position].detach() for position in self._inputs}
        outputs = list(map(self._as_tensor, compiled.model.run(inputs).values()))
        compiled.calls += 1
        for position, value in zip(self._written, outputs[len(graph.computed) :], strict=True):
            arguments[position].copy_(value)
        pairs = zip(outputs, graph.computed, strict=False)
        return [laid_out(tensor, spec.dim_order) for tensor, spec in pairs]

    def _require_own_memory(self, arguments: Sequence[Any], written: Sequence[int]) -> None:
        for position, other in itertools.product(written, self._graph.input_sizes):
            first, second = (arguments[p].untyped_storage().data_ptr() for p in (position, other))
            if position != other and first == second != 0:
                names = self._graph.names
                raise InputError(
                    f"The module writes to {names[position]!r}, which shares its memory with "
                    f"{names[other]!r}. On the device each is a copy, so pass a clone of one."
                )

    def _instance(self, arguments: Sequence[Any]) -> _Instance:
        """The record of these weights, emptied if they have changed since it was made."""
        graph, instances = self._graph, self._instances
        parameters = [arguments[position] for position in graph.parameters]
        key = tuple(map(id, parameters))
        now = {
            position: fingerprint(arguments[position], self._hashes(position))
            for position in (*graph.parameters, *graph.buffers)
            if position not in self._inputs
        }
        if key not in instances:
            references = [weakref.ref(x, lambda _: instances.pop(key, None)) for x in parameters]
            instances[key] = _Instance(now, references)
        instance = instances[key]
        if changed := [p for p, value in now.items() if instance.fingerprints[p] != value]:
            instance.close()
            instance.unpaddable.clear()
            instance.fingerprints = now
            if set(changed).isdisjoint(graph.parameters):
                # Buffers that change alone are likely to do so at every call.
                self._inputs += changed
        return instance

    def _hashes(self, position: int) -> bool:
        """A buffer may be replaced by a tensor at the same address, so it is always hashed."""
        return self._options.hash_weights or position in self._graph.buffers

    def _compiled(self, instance: _Instance, arguments: Sequence[Any]) -> CompiledGraph:
        places, has_free_rows = self._bucketed_places(arguments), self._has_free_rows(arguments)
        key = self._key(arguments, places, has_free_rows)
        if key in instance.unpaddable:
            places, key = {}, self._key(arguments, {}, has_free_rows)
        if key not in instance.graphs:
            with torch.inference_mode(False), torch.no_grad():
                module = TracedModule(self._graph, arguments, self._inputs, self._written or ())
                examples = {self._graph.names[p]: arguments[p].clone() for p in self._inputs}
                if places and (fault := padding_fault(module, examples, places, self._options)):
                    _warn_of_padding(fault, places)
                    instance.unpaddable.add(key)
                    return self._compiled(instance, arguments)
                if len(instance.graphs) == _KEPT_MODELS:
                    instance.graphs.pop(next(iter(instance.graphs))).model.close()
                instance.graphs[key] = self._compile(module, examples, places, has_free_rows)
        instance.graphs[key] = instance.graphs.pop(key)
        return instance.graphs[key]

    def _fixed_bucket_axes(self, position: int) -> int:
        """How many of an input's bucketed axes the graph takes at only one size."""
        sizes = self._graph.input_sizes[position]
        axes = [key for key in self._options.buckets if -len(sizes) <= key < len(sizes)]
        return sum(sizes[axis].is_number for axis in axes)

    def _bucketed_places(self, arguments: Sequence[Any]) -> Places:
        """What `compile` would pad: the axis of each input that has the first input's size."""
        places = {}
        for key in self._options.buckets:
            having = [p for p in self._inputs if -arguments[p].ndim <= key < arguments[p].ndim]
            if having and not self._graph.input_sizes[having[0]][key].is_number:
                size = arguments[having[0]].shape[key]
                for position in having:
                    if arguments[position].shape[key] == size:
                        places[self._graph.names[position], key % arguments[position].ndim] = key
        return places

    def _has_free_rows(self, arguments: Sequence[Any]) -> bool:
        """Whether `batch_size` applies, which needs the same free first axis in all inputs."""
        if not self._options.row_keywords:
            return False
        traced = [self._graph.input_sizes[position] for position in self._inputs]
        if any(not sizes or sizes[0].is_number for sizes in traced):
            return False
        return len({arguments[position].shape[0] for position in self._inputs}) == 1

    def _key(self, arguments: Sequence[Any], places: Places, has_free_rows: bool) -> Hashable:
        """Calls with the same key can share a model."""
        sizes = {
            (self._graph.names[position], axis): size
            for position in self._inputs
            for axis, size in enumerate(arguments[position].shape)
            if axis > 0 or not has_free_rows
        }
        fixed = tuple(item for item in sizes.items() if item[0] not in places)
        numbers = tuple(repr(number_in(arguments[position])) for position in self._graph.numbers)
        return tuple(self._inputs), fixed, numbers

    def _compile(
        self, module: TracedModule, examples: Mapping[str, Any], places: Places, has_free_rows: bool
    ) -> CompiledGraph:
        options = self._options
        keywords = {
            **options.keywords,
            **(options.row_keywords if has_free_rows else {}),
            "buckets": {key: options.buckets[key] for key in places.values()},
            "pad_values": {name: options.pad_value(name) for name, _ in places},
        }
        compiled = CompiledGraph(compile(module, example_inputs=examples, **keywords))
        _in_use[next(_serial_numbers)] = compiled
        _log.info("torch.compile made %r.", compiled.model)
        if not self._compiles:
            self._warn_of_fixed_sizes()
        self._compiles += 1
        if self._compiles == _COMPILES_BEFORE_WARNING:
            _log.warning(
                "torch.compile has compiled one graph %d times: once for each shape, each value "
                'of a number among its arguments, and each set of weights. The options "buckets" '
                'and "batch_size" let shapes share a model.',
                self._compiles,
            )
        return compiled

    def _warn_of_fixed_sizes(self) -> None:
        traced = [self._graph.input_sizes[position] for position in self._inputs]
        for axis in self._options.free_axes:
            sizes = [own[axis] for own in traced if -len(own) <= axis < len(own)]
            if sizes and all(size.is_number and size > 1 for size in sizes):
                _log.warning(
                    "torch's graph takes only the size %s along axis %d, so buckets and batch_size "
                    "do not apply there. Each other size is traced and compiled anew.",
                    sizes[0],
                    axis,
                )


class _WithoutBackward(torch.autograd.Function):  # type: ignore[misc]
    """It ties results to their sources, so that `backward` fails and does not skip them."""

    @staticmethod
    def forward(context: Any, graph: TracedGraph, computed: list[Any], *sources: Any) -> Any:
        pairs = zip(computed, graph.computed, strict=True)
        context.mark_non_differentiable(*(x for x, spec in pairs if not spec.requires_grad))
        return tuple(computed)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> NoReturn:
        raise TrainingError(f"backward cannot pass through a compiled module. {USE_A_TRAINER}")


def _warn_of_padding(fault: str, places: Places) -> None:
    _log.warning(
        "The buckets are not used for the inputs %s, since %s. Each shape is compiled instead. "
        'Pass a mask such as attention_mask, and check "buckets" and "pad_values".',
        list(dict.fromkeys(name for name, _ in places)),
        fault,
    )
