"""A torch module whose weights are on the meta device, as a source that can only be planned."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.utils import _pytree

from ipu_bridge.base.collector import rare_collections
from ipu_bridge.base.dtypes import Array
from ipu_bridge.dialect.absent import AbsentTensor
from ipu_bridge.frontends.binding import Binding
from ipu_bridge.frontends.eager import CHECK_THE_INPUTS, Run, as_array
from ipu_bridge.frontends.torch.eager_module import EagerModule
from ipu_bridge.frontends.torch.exported_graph import separate_outputs, written_buffers
from ipu_bridge.frontends.torch.module_source import ModuleSource

_FAILS = "its forward cannot be traced without its weights"
_WAY_OUT = f"{CHECK_THE_INPUTS} A forward that branches on a tensor's values cannot be exported."


class MetaSource(ModuleSource):
    """The module is only traced, and never run. So nothing checks the export against it."""

    has_weights = False
    _runs_optimizer = False  # it would fold the stand-ins as if they were the weights

    def __init__(
        self, module: Any, example_inputs: Any, input_shapes: Any, known: Mapping[int, Any] = {}
    ) -> None:
        """`known` has the real values of some of the module's meta tensors, by their `id`."""
        self._known = known
        self._first: ir.Model | None = None
        super().__init__(module, _pytree.tree_map(_on_host, example_inputs), input_shapes)

    def _eager_of(self, module: Any) -> EagerModule:
        eager = _Unrun(module)
        eager.drops_caches = True
        return eager

    def _first_run(self, binding: Binding) -> Run:
        """The first export tells which buffers the forward writes. Without any, it is kept."""
        self._binding, self.state = binding, {}
        model, written = self._traced(binding.examples)
        self._first = None if written else model
        return Run([], {}, {key: self._eager.value_of(key) for key in written}, [])

    def _capture(self, examples: Mapping[str, Array], training: bool) -> ir.Model:
        shapes = [x.shape for x in examples.values()]
        if self._first is not None and shapes == [x.shape for x in self._first.graph.inputs]:
            return self._first
        return self._traced(examples)[0]

    def output_shapes(self, shapes: Mapping[str, Any]) -> None:  # type: ignore[override]
        return None

    @rare_collections()
    def _traced(self, examples: Mapping[str, Array]) -> tuple[ir.Model, list[str]]:
        eager = self._eager
        with eager.in_modes(_FAILS, _WAY_OUT), _standing_in(eager.model, self._known) as storages:
            exported = self._exported(eager, examples)
            graph = exported.model.graph
            for value in graph.initializers.values():
                tensor = value.const_value
                if _storage(tensor.raw) in storages:
                    value.const_value = AbsentTensor(tensor.dtype.numpy(), tensor.shape.numpy())
                else:
                    value.const_value = ir.Tensor(np.array(tensor.numpy()), name=value.name)
            separate_outputs(graph)
            self._annotate(graph, exported, list(examples), eager)
        return exported.model, written_buffers(exported.exported_program)


class _Unrun(EagerModule):
    def value_of(self, key: str) -> Array:
        """A buffer that becomes state needs a first value, on which no estimate depends."""
        return as_array(_on_host(self.model.get_buffer(key)))


def _on_host(value: Any) -> Any:
    is_meta = isinstance(value, torch.Tensor) and value.is_meta
    return torch.zeros(value.shape, dtype=value.dtype, device="cpu") if is_meta else value


def _storage(tensor: Any) -> int | None:
    return tensor.untyped_storage().data_ptr() if isinstance(tensor, torch.Tensor) else None


@contextlib.contextmanager
def _standing_in(module: Any, known: Mapping[int, Any]) -> Iterator[set[int | None]]:
    """Replace each meta tensor by one number on the host, repeated. It gives their storages.

    Tracing reads no values, but it refuses to mix devices, and a forward makes tensors on the host.
    """
    places = [
        (holder, key, tensor)
        for holder, key, tensor in _tensors_in(module)
        if isinstance(tensor, torch.Tensor) and tensor.is_meta
    ]
    stand_ins, storages = dict(known), set()
    try:
        for holder, key, tensor in places:
            if id(tensor) not in stand_ins:  # tied weights share one
                own = torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
                if isinstance(tensor, torch.nn.Parameter):
                    own = torch.nn.Parameter(own, tensor.requires_grad)
                stand_ins[id(tensor)] = own
                storages.add(_storage(own))
            holder[key] = stand_ins[id(tensor)]
        yield storages
    finally:
        for holder, key, tensor in places:
            holder[key] = tensor


def _tensors_in(module: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Each attribute and each item of an attribute, with the dict or list that holds it."""
    for part in module.modules():
        for name, attribute in vars(part).items():
            yield vars(part), name, attribute
            if isinstance(attribute, dict):  # as the tables of parameters and buffers are
                yield from ((attribute, key, item) for key, item in attribute.items())
            elif isinstance(attribute, list):
                yield from ((attribute, index, item) for index, item in enumerate(attribute))
