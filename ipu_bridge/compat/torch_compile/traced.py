"""A graph from Dynamo: what its arguments are, and how its results follow from the device's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ipu_bridge.compat.torch_compile import dynamo
from ipu_bridge.compat.torch_compile.fused_attention import UNFUSED
from ipu_bridge.compat.torch_compile.layout import dim_order
from ipu_bridge.errors import CompileError, Problem

Symbols = Mapping[Any, Any]  # the value of each symbolic size in one call
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Computed:
    """A tensor that the device computes."""

    dim_order: tuple[int, ...]  # torch's layout, on which a later `view` may rely
    requires_grad: bool


@dataclass(frozen=True)
class _Result:
    """One of the graph's results. With only a `base`, it is that tensor itself."""

    base: int | None = None  # a position among the arguments, followed by the computed tensors
    view: tuple[Any, ...] | None = None  # the offset from the base, the sizes and the strides
    number: Any = None


class TracedGraph:
    """Dynamo passes weights, inputs and sizes alike as arguments; here they are told apart.

    `function` takes those arguments and returns only what the device must compute. Sizes, and
    views that share memory with an argument or another result, are made afterwards by `results`.
    """

    def __init__(self, graph_module: Any) -> None:
        nodes = list(graph_module.graph.nodes)
        placeholders = [node for node in nodes if node.op == "placeholder"]
        self.names = _unique([dynamo.name_of(node) for node in placeholders])
        # Each of these has positions among the arguments.
        self.parameters: list[int] = []
        self.buffers: list[int] = []
        self.data: list[int] = []
        self.numbers: list[int] = []  # which are fixed when compiling
        self.sizes: dict[int, tuple[int, int]] = {}  # each with the tensor and axis that have it
        self.input_sizes: dict[int, list[Any]] = {}
        self._input_strides: dict[int, list[Any]] = {}
        self._input_numbers: dict[int, Any] = {}
        self._sort_arguments(placeholders)

        self._results: list[_Result] = []
        computed = self._sort_results(nodes, placeholders)
        self.computed = [
            Computed(dim_order(_value(node)), _value(node).requires_grad) for node in computed
        ]
        switches = [node for node in nodes if node.target is torch._C._set_grad_enabled]
        self.final_grad_mode: bool | None = switches[-1].args[0] if switches else None
        self.function = self._rewritten(graph_module, placeholders, computed, switches)

    def results(self, arguments: Sequence[Any], computed: Sequence[Any]) -> tuple[Any, ...]:
        tensors, found = [*arguments, *computed], []
        symbols: Symbols | None = None
        for result in self._results:
            if result.base is not None and result.view is None:
                found.append(tensors[result.base])
                continue
            if symbols is None:
                symbols = self._symbols(arguments)
            if result.base is None or result.view is None:
                found.append(_evaluated(result.number, symbols))
            else:
                base = tensors[result.base]
                offset, *layout = (_evaluated(size, symbols) for size in result.view)
                sizes, strides = layout[: len(layout) // 2], layout[len(layout) // 2 :]
                found.append(base.as_strided(sizes, strides, base.storage_offset() + offset))
        return tuple(found)

    def _sort_arguments(self, placeholders: Sequence[Any]) -> None:
        for position, node in enumerate(placeholders):
            value = _value(node)
            if not isinstance(value, torch.Tensor):
                self._input_numbers[position] = _expression(value)
            elif dynamo.is_wrapped_number(node):
                self.numbers.append(position)
                for user in node.users:
                    self._input_numbers[position] = _expression(_value(user))
            else:
                self.input_sizes[position] = list(map(_expression, value.shape))
                self._input_strides[position] = list(map(_expression, value.stride()))
                if isinstance(value, torch.nn.Parameter):
                    self.parameters.append(position)
                elif dynamo.is_held_by_module(node):
                    self.buffers.append(position)
                else:
                    self.data.append(position)
        places = {
            size: (position, axis)
            for position, sizes in self.input_sizes.items()
            for axis, size in enumerate(sizes)
        }
        for position, number in self._input_numbers.items():
            if position in self.numbers:
                continue
            if number in places:
                self.sizes[position] = places[number]
            elif placeholders[position].users:
                self.numbers.append(position)

    def _sort_results(self, nodes: Sequence[Any], placeholders: Sequence[Any]) -> list[Any]:
        """Fill `_results`, and return the nodes whose values the device computes."""
        owners: dict[Any, Any] = {}  # the first node with each storage
        for node in (*placeholders, *nodes):
            if isinstance(_value(node), torch.Tensor):
                owners.setdefault(_storage(node), node)
        returned = nodes[-1].args[0]
        storages = [_storage(node) for node in returned if isinstance(_value(node), torch.Tensor)]
        bases = list(placeholders)
        for node in returned:
            value = _value(node)
            if not isinstance(value, torch.Tensor):
                self._results.append(self._number_result(node))
                continue
            base = owners[_storage(node)]
            if base.op != "placeholder" and storages.count(_storage(node)) == 1:
                base = node
            if base not in bases:
                bases.append(base)
            self._results.append(_Result(bases.index(base), self._view(node, base)))
        return bases[len(placeholders) :]

    def _number_result(self, node: Any) -> _Result:
        value = _value(node)
        if not isinstance(value, (*_SYMBOLIC, int, float)):
            raise _refusal(node, "its result is neither a tensor nor a number")
        self._require_known(node, [_expression(value)])
        return _Result(number=_expression(value))

    def _view(self, node: Any, base: Any) -> tuple[Any, ...] | None:
        value, whole = _value(node), _value(base)
        if value is whole:
            return None
        if value.dtype != whole.dtype:
            raise _refusal(node, "it returns a view of another dtype")
        offset = _expression(value.storage_offset()) - _expression(whole.storage_offset())
        view = (offset, *map(_expression, (*value.shape, *value.stride())))
        self._require_known(node, view)
        return view

    def _require_known(self, node: Any, expressions: Sequence[Any]) -> None:
        known = set(self._input_numbers.values())
        known.update(*self.input_sizes.values(), *self._input_strides.values())
        if any(not expression.free_symbols <= known for expression in expressions):
            raise _refusal(node, "it returns a number or a view that depends on a tensor's values")

    def _symbols(self, arguments: Sequence[Any]) -> Symbols:
        pairs = [(symbol, number_in(arguments[p])) for p, symbol in self._input_numbers.items()]
        for position, sizes in self.input_sizes.items():
            pairs += zip(sizes, arguments[position].shape, strict=True)
            pairs += zip(self._input_strides[position], arguments[position].stride(), strict=True)
        return {symbol: sympy.sympify(value) for symbol, value in pairs if symbol.is_Symbol}

    def _rewritten(
        self,
        graph_module: Any,
        placeholders: Sequence[Any],
        computed: Sequence[Any],
        switches: Sequence[Any],
    ) -> Any:
        """A copy that takes plain numbers, leaves the grad mode alone and returns `computed`."""
        graph = torch.fx.Graph()
        copies: dict[Any, Any] = {node: graph.placeholder(node.name) for node in placeholders}
        for position in self.numbers:
            if isinstance(_value(node := placeholders[position]), torch.Tensor):
                copies.update(dict.fromkeys(node.users, copies[node]))
        copies.update(dict.fromkeys(switches))
        graph.graph_copy(graph_module.graph, copies)
        graph.output(tuple(copies[node] for node in computed))
        for node in graph.nodes:
            node.meta = {}  # Dynamo's notes refer to the call's tensors
            node.target = UNFUSED.get(node.target, node.target)
        return torch.fx.GraphModule(graph_module, graph).forward


def number_in(argument: Any) -> Any:
    return argument.item() if isinstance(argument, torch.Tensor) else argument


def _value(node: Any) -> Any:
    """What a node gave while tracing: a tensor without data, or a symbolic number."""
    return node.meta.get("example_value")


def _storage(node: Any) -> Any:
    return StorageWeakRef(_value(node).untyped_storage())


def _expression(number: Any) -> Any:
    return number.node.expr if isinstance(number, _SYMBOLIC) else sympy.sympify(number)


def _evaluated(expression: Any, symbols: Symbols) -> int | float | bool:
    value = expression.xreplace(symbols)
    if value.is_Boolean:
        return bool(value)
    return int(value) if value.is_Integer else float(value)


def _unique(names: Sequence[str]) -> list[str]:
    """A size has the path of its tensor and more, so only unusual paths give the same name."""
    return [name if names.count(name) == 1 else f"{name}_{i}" for i, name in enumerate(names)]


def _refusal(node: Any, cause: str) -> CompileError:
    way_out = "Return a tensor of its own, and take it apart outside the compiled function."
    return CompileError([Problem(node.name, "result", cause, way_out)])
