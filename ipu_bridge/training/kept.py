"""The outputs and gradients that a trainer keeps from its latest step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from ipu_bridge.autodiff.recipe import Recipe
from ipu_bridge.base.dtypes import Array, Dims
from ipu_bridge.executable.executable import Variant
from ipu_bridge.interface.batching import Batching
from ipu_bridge.interface.rows import resized
from ipu_bridge.interface.signature import Shapes
from ipu_bridge.lowering.training import KEPT_PREFIX


class Kept:
    """Holds what a step gave beside its loss, under the model's names and without padding."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.outputs: dict[str, Array] = {}
        self.gradients: dict[str, Array] = {}

    def take(
        self, results: Sequence[Array], variant: Variant, batching: Batching, call: Shapes
    ) -> None:
        specs, self.outputs = variant.signature.outputs[1:], {}
        for index, (spec, result) in enumerate(zip(specs, results, strict=False)):
            shape = cast(Dims, spec.shape)
            real = batching.unpadded_shape(call, index, shape, variant.cuts)
            name = spec.name.removeprefix(KEPT_PREFIX)
            self.outputs[name] = resized(result, shape, real, batching.micro_batches)
        self.gradients = dict(zip(self._recipe.kept_gradients, results[len(specs) :], strict=True))
