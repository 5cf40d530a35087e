"""Compile and run a source on the user's examples, apart from any model that a user holds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.tensors import IArray
from ipu_bridge.compiler import state
from ipu_bridge.compiler.building import build_variant
from ipu_bridge.compiler.request import Request
from ipu_bridge.errors import OptionError
from ipu_bridge.executable.executable import Variant
from ipu_bridge.frontends.source import Source
from ipu_bridge.interface.rows import repeated_to


@dataclass(frozen=True)
class Trial:
    """One micro-batch of the examples. Any state is an ordinary input and output in it."""

    source: Source
    request: Request
    feeds: Mapping[str, Array]  # in the order of the source's inputs

    @property
    def sample(self) -> list[IArray]:
        return list(map(IArray, self.feeds.values()))

    def variant(self, **options: Any) -> Variant:
        """The source compiled for the sample, with these options changed."""
        shapes = {name: x.shape for name, x in self.feeds.items()}
        return build_variant(self.source, self.request.with_options(**options), shapes)


def trial_of(source: Source, request: Request, purpose: str) -> Trial:
    """`purpose` begins the error that asks for examples."""
    if missing := [name for name in request.declared if name not in request.examples]:
        raise OptionError(
            f"{purpose} needs real sample values of {missing}: give example_inputs, or "
            "--input to the command."
        )
    batching = replace(request.batching, micro_batches=1)
    arrays = [request.examples[name] for name in request.declared]
    if rows := batching.batch_size:
        arrays = [repeated_to(x, (rows, *x.shape[1:])) for x in arrays]
    padded = batching.padded(list(map(IArray, arrays)))
    feeds = {name: x.numpy() for name, x in zip(request.declared, padded, strict=True)}
    shapes = state.state_shapes(source, request, {name: x.shape for name, x in feeds.items()})
    for name, initial in state.initial_values(request, shapes).items():
        feeds[name] = repeated_to(request.examples.get(name, initial), initial.shape)
    plain = replace(request, state={}, dump=None)
    plain = plain.with_options(batches_per_step=1, replicas=1, batch_size=None)
    return Trial(source, plain, {s.name: feeds[s.name] for s in source.inputs if s.name in feeds})
