"""A saved Paddle model as a source."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from ipu_bridge.base.dtypes import Dims
from ipu_bridge.frontends.paddle.reader import SavedModel
from ipu_bridge.frontends.stored import StoredSource


class SavedSource(StoredSource):
    """Paddle's predictor takes other sizes than a program declares, so this does too."""

    allows_other_sizes = True

    def __init__(self, saved: SavedModel, ends: Sequence[str], training: bool) -> None:
        super().__init__(saved.to_onnx(ends), training)
        self._saved, self._ends = saved, ends

    def graph(self, shapes: Mapping[str, Dims], training: bool = False) -> ir.Model:
        if any(spec.mismatch(shapes[spec.name]) for spec in self.inputs if spec.name in shapes):
            return self._with_free_sizes
        return super().graph(shapes, training)

    @functools.cached_property
    def _with_free_sizes(self) -> ir.Model:
        """Any size that the program declares may follow from the one that was overridden."""
        return self._saved.to_onnx(self._ends, trusts_sizes=False)
