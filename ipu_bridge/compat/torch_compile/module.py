"""A traced graph as a module that `compile` can take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ipu_bridge.compat.torch_compile.layout import dim_order, laid_out
from ipu_bridge.compat.torch_compile.traced import TracedGraph, number_in


class TracedModule(torch.nn.Module):  # type: ignore[misc]
    """It holds the weights and numbers of one call, and takes the other tensors by name.

    Sizes are read from those tensors, so it runs at a bucket's size too. It changes none of them:
    the new values of those that the graph writes to are its last results.
    """

    def __init__(
        self,
        graph: TracedGraph,
        arguments: Sequence[Any],
        inputs: Sequence[int],
        written: Sequence[int],
    ) -> None:
        super().__init__()
        self.training = False
        self._graph, self._inputs, self._written = graph, inputs, written
        self._count = len(arguments)
        self._numbers = {position: number_in(arguments[position]) for position in graph.numbers}
        self._layouts = {
            p: dim_order(arguments[p]) for p in inputs if not arguments[p].is_contiguous()
        }
        self._weights: dict[int, str] = {}
        for position in graph.input_sizes:
            if position not in inputs:
                name, weight = graph.names[position].replace(".", "_"), arguments[position]
                while hasattr(self, name):
                    name += "_"
                data = weight.clone() if weight.is_inference() else weight.detach()
                self.register_parameter(name, torch.nn.Parameter(data, requires_grad=False))
                self._weights[position] = name

    def forward(self, /, **tensors: Any) -> tuple[Any, ...]:
        values = self._numbers | {p: getattr(self, name) for p, name in self._weights.items()}
        values |= {position: tensors[self._graph.names[position]] for position in self._inputs}
        values |= {p: laid_out(values[p], order) for p, order in self._layouts.items()}
        values |= {position: values[position].clone() for position in self._written}
        values |= {p: values[tensor].shape[axis] for p, (tensor, axis) in self._graph.sizes.items()}
        results = self._graph.function(*map(values.get, range(self._count)))
        return (*results, *(values[position] for position in self._written))


def written_arguments(graph: TracedGraph, arguments: Sequence[Any]) -> list[int]:
    """The tensors that the graph changes in place, found by running it on copies."""
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]):
        copies = {position: arguments[position].clone() for position in graph.input_sizes}
        versions = {position: copy._version for position, copy in copies.items()}
        graph.function(
            *(copies[p] if p in copies else number_in(x) for p, x in enumerate(arguments))
        )
        # A write through `.data` is not counted in the version.
        return [
            position
            for position, copy in copies.items()
            if copy._version != versions[position] or not _is_same(copy, arguments[position])
        ]


def _is_same(a: Any, b: Any) -> bool:
    return torch.equal(a, b) or torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)
