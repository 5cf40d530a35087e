"""The simulator's reading of what only training graphs have."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.autodiff import gradient_operators
from ipu_bridge.base.dtypes import BOOL, F16, F32, Array, Dims
from ipu_bridge.dialect.values import attributes, dims, dtype, operands
from ipu_bridge.runtime.simulator.translation import Translation
from ipu_bridge.runtime.simulator.watch import Rounding


class TrainingTranslation(Translation):
    """Variables are inputs so that they can change, and Dropout's masks so that they repeat."""

    def __init__(self, rounding: Rounding | None = None) -> None:
        super().__init__(rounding)
        # It saves a step no time, and makes ONNX Runtime check the whole graph once more.
        self.out.unwanted_rewrites.append("GemmActivationFusion")
        self._masks: list[tuple[str, Dims, float]] = []
        self.updated: dict[ir.Value, ir.Value] = {}  # a statistic, and the value that replaces it

    def node(self, node: ir.Node) -> None:
        if node.domain == gradient_operators.DOMAIN:
            meaning, names = (
                gradient_operators.MEANINGS[node.op_type],
                map(self._name, operands(node)),
            )
            results = [meaning(self.out, dims(node.outputs[0]), *names, **attributes(node))]
        elif node.op_type == "BatchNormalization":
            results = self._batch_norm(node, **attributes(node))
        elif node.op_type == "Dropout":
            results = self._dropout(node, **attributes(node))
        else:
            super().node(node)
            return
        for value, name in zip(node.outputs, results, strict=True):
            self._names[value] = self._rounded(name, node, value) if dtype(value) == F16 else name

    def result(self, value: ir.Value) -> str:
        """An output, which may be the same tensor as another, or as an input."""
        return self.out.output(self.out.unshared(self._name(value)), F32, dims(value))

    def masks(self, seeds: Sequence[int]) -> dict[str, Array]:
        """With the rounding's noise. They are the same for the same seeds, whatever ran before."""
        found = self._rounding.noise(seeds)
        if not self._masks:
            return found
        bits = np.random.SFC64(seeds)
        for name, shape, ratio in self._masks:
            count = int(np.prod(shape))
            draws = bits.random_raw(count // 4 + 1).view(np.uint16)[:count]
            found[name] = np.asarray(draws.reshape(shape) >= round(ratio * 2**16))
        return found

    def _dropout(self, node: ir.Node, ratio: float) -> list[str]:
        out, (x,) = self.out, operands(node)
        mask = out.input(BOOL, dims(x))
        self._masks.append((mask, dims(x), ratio))
        factors = out.op("Mul", out.cast(mask, F32), out.constant(1 / (1 - ratio), F32))
        return [out.op("Mul", self._name(x), factors), mask]

    def _batch_norm(self, node: ir.Node, epsilon: float, momentum: float) -> list[str]:
        out, (x, scale, bias, *statistics) = self.out, operands(node)

        def mean(planes: str) -> str:
            rows = out.op("ReduceMean", planes, out.ints([2]), keepdims=0)
            return out.op("ReduceMean", rows, out.ints([0]), keepdims=0)

        def column(vector: str) -> str:
            return out.reshape(vector, [-1, 1])

        planes = out.reshape(self._name(x), [*dims(x)[:2], -1])
        centre = mean(planes)
        centred = out.op("Sub", planes, column(centre))
        variance = mean(out.op("Mul", centred, centred))
        inverse = out.op(
            "Reciprocal", out.op("Sqrt", out.op("Add", variance, out.constant(epsilon, F32)))
        )
        scaled = out.op("Mul", centred, column(out.op("Mul", inverse, self._name(scale))))
        y = out.reshape(out.op("Add", scaled, column(self._name(bias))), dims(x))
        running = []
        for old, new, result in zip(statistics, (centre, variance), node.outputs[1:], strict=False):
            kept = out.op(
                "Mul", self._name(self.updated.get(old, old)), out.constant(momentum, F32)
            )
            running.append(out.op("Add", kept, out.op("Mul", new, out.constant(1 - momentum, F32))))
            self.updated[old] = result
        return [y, *running, centre, inverse]
