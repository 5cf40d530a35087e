"""The losses, written in the dialect. Each is a mean, and is computed in float32."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F32, I32
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.values import dims, dtype, new_value, rank
from ipu_bridge.errors import OptionError

CROSS_ENTROPY = "cross_entropy"
LOSSES = (CROSS_ENTROPY, "mse", "l1", "binary_cross_entropy", "binary_cross_entropy_with_logits")
_TINY = 1e-12  # keeps the logarithm of a saturated probability finite


@dataclass(frozen=True)
class Loss:
    """One of `LOSSES`, between the model's first output and the labels; or else that output."""

    name: str
    ignore_index: int = -100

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
                return self._cross_entropy(g, y, _labels(g, I32, dims(y)[:-1]))
            if self.has_labels:
                y = self._elementwise(g, y, _labels(g, F32, dims(y)))
            return g.reduce("ReduceMean", g.reshape(y, [-1]), [0])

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


def _labels(g: Builder, element: np.dtype, shape: Sequence[int]) -> ir.Value:
    g.graph.inputs.append(new_value(element, shape, "labels"))
    return g.graph.inputs[-1]
