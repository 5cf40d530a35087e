"""The losses, written in the dialect. Each is a mean, and is computed in float32."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import BOOL, F32, I32
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.values import dims, dtype, new_value, rank
from ipu_bridge.errors import OptionError

CROSS_ENTROPY = "cross_entropy"
LOSSES = (CROSS_ENTROPY, "mse", "l1", "binary_cross_entropy", "binary_cross_entropy_with_logits")
_NO_CLASS = -1e30  # the logit of a class that is only padding
_TINY = 1e-12  # keeps the logarithm of a saturated probability finite


@dataclass(frozen=True)
class Loss:
    """One of `LOSSES`, between the model's first output and the labels; or else that output.

    It appends inputs to the graph: the labels, if it has any, and then a mask, if it needs one.
    """

    name: str
    ignore_index: int = -100
    padded_axes: tuple[int, ...] = ()  # of the output, whose ends come from a bucket's padding

    def masked_axes(self, output_rank: int) -> tuple[int, ...]:
        """The axes along which the mask says what is real. Padded class labels are just ignored."""
        if self.name != CROSS_ENTROPY:
            return self.padded_axes
        return tuple(axis for axis in self.padded_axes if axis == output_rank - 1)

    @property
    def has_labels(self) -> bool:
        return self.name in LOSSES

    def __call__(self, g: Builder, outputs: Sequence[ir.Value]) -> ir.Value:
        y = outputs[0]
        if dtype(y).kind != "f" or 0 in dims(y) or (self.name == CROSS_ENTROPY and not rank(y)):
            raise OptionError(
                f"The loss {self.name!r} cannot use an output of {dtype(y)} {dims(y)}. Choose "
                "another tensor with outputs=."
            )
        with g.full_precision():
            y = g.cast(y, F32)
            if self.name == CROSS_ENTROPY:
                labels = _new_input(g, I32, dims(y)[:-1], "labels")
                if (mask := self._mask(g, y)) is not None:
                    y = g.where(mask, y, _NO_CLASS)
                return self._cross_entropy(g, y, labels)
            if self.has_labels:
                y = self._elementwise(g, y, _new_input(g, F32, dims(y), "labels"))
            if (mask := self._mask(g, y)) is None:
                return g.reduce("ReduceMean", g.reshape(y, [-1]), [0])
            total, counted = (
                g.reduce("ReduceSum", g.reshape(x, [-1]), [0])
                for x in (g.where(mask, y, 0), g.cast(mask, F32))
            )
            repeats = math.prod(dims(y)) // math.prod(dims(mask))
            return g.div(total, g.mul(g.op("Max", counted, 1), repeats))

    def _mask(self, g: Builder, y: ir.Value) -> ir.Value | None:
        axes = self.masked_axes(rank(y))
        shape = [size if axis in axes else 1 for axis, size in enumerate(dims(y))]
        return _new_input(g, BOOL, shape, "loss_mask") if axes else None

    def _cross_entropy(self, g: Builder, logits: ir.Value, labels: ir.Value) -> ir.Value:
        rows, classes = math.prod(dims(labels)), dims(logits)[-1]
        marks.CLASSES.set(labels, classes)
        labels = g.reshape(labels, [rows])
        ignored = g.op("Equal", labels, self.ignore_index)
        positions = g.add(g.where(ignored, 0, labels), np.arange(rows, dtype=I32) * classes)
        logarithms = g.op("LogSoftmax", g.reshape(logits, [rows, classes]), axis=1)
        picked = g.where(ignored, 0, g.gather(g.reshape(logarithms, [-1]), positions, 0))
        counted = g.reduce("ReduceSum", g.cast(g.op("Not", ignored), F32), [0])
        return g.div(g.op("Neg", g.reduce("ReduceSum", picked, [0])), g.op("Max", counted, 1))

    def _elementwise(self, g: Builder, y: ir.Value, labels: ir.Value) -> ir.Value:
        if self.name == "binary_cross_entropy_with_logits":
            return g.sub(g.op("Softplus", y), g.mul(y, labels))
        if self.name == "binary_cross_entropy":
            yes, no = (g.op("Log", g.add(p, _TINY)) for p in (y, g.sub(1, y)))
            return g.sub(g.mul(g.sub(labels, 1), no), g.mul(labels, yes))
        difference = g.sub(y, labels)
        return g.mul(difference, difference) if self.name == "mse" else g.op("Abs", difference)


def _new_input(g: Builder, element: np.dtype, shape: Sequence[int], name: str) -> ir.Value:
    while any(value.name == name for value in g.graph.inputs):
        name += "_"
    g.graph.inputs.append(new_value(element, shape, name))
    return g.graph.inputs[-1]
