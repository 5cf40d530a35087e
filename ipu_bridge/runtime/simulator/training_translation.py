"""The simulator's reading of what only training graphs have."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.autodiff import gradient_operators
from ipu_bridge.autodiff.lstm_steps import lstm_steps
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
            meaning = gradient_operators.MEANINGS[node.op_type]
            names = ["" if value is None else self._name(value) for value in node.inputs]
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

    def _arithmetic(self, node: ir.Node, inputs: list[str], attrs: dict[str, Any]) -> list[str]:
        """Forms that make a step faster than ONNX Runtime's own kernels do."""
        out, shapes = self.out, list(map(dims, node.outputs))
        if node.op_type == "LSTM":
            count, batch, _ = dims(operands(node)[0])
            steps = lstm_steps(out, count, batch, attrs["hidden_size"], *inputs)
            y = out.op("Concat", *(step.hidden for step in steps), axis=0)
            results = [y, steps[-1].hidden, steps[-1].cell]
        elif _sums_leading_axes(node):
            rows = math.prod(dims(operands(node)[0])) // math.prod(shapes[0])
            results = [gradient_operators.sum_of_rows(out, inputs[0], rows)]
        else:
            return super()._arithmetic(node, inputs, attrs)
        return list(map(out.reshape, results, shapes))

    def _dropout(self, node: ir.Node, ratio: float) -> list[str]:
        out, (x,) = self.out, operands(node)
        mask = out.input(BOOL, dims(x))
        self._masks.append((mask, dims(x), ratio))
        factors = out.op("Mul", out.cast(mask, F32), out.constant(1 / (1 - ratio), F32))
        return [out.op("Mul", self._name(x), factors), mask]

    def _batch_norm(self, node: ir.Node, epsilon: float, momentum: float) -> list[str]:
        out, (x, scale, bias, *statistics) = self.out, operands(node)
        batch, channels, *field = dims(x)

        def mean(planes: str) -> str:
            rows = out.op("ReduceSum", planes, out.ints([2]), keepdims=0)
            total = out.op("ReduceSum", rows, out.ints([0]), keepdims=0)
            return out.op("Div", total, out.constant(batch * math.prod(field), F32))

        # With the very shapes that the gradient has, the two share `centred`.
        planes = out.reshape(self._name(x), [batch, channels, math.prod(field)])
        centre = mean(planes)
        centred = out.op("Sub", planes, out.reshape(centre, [channels, 1]))
        variance = mean(out.op("Mul", centred, centred))
        inverse = out.op(
            "Reciprocal", out.op("Sqrt", out.op("Add", variance, out.constant(epsilon, F32)))
        )
        affine = (self._name(scale), self._name(bias), out.constant(np.zeros(channels, F32)))
        y = out.op("BatchNormalization", centred, *affine, variance, epsilon=epsilon)
        y = out.reshape(y, dims(x))
        running = []
        for old, new, result in zip(statistics, (centre, variance), node.outputs[1:], strict=False):
            kept = out.op(
                "Mul", self._name(self.updated.get(old, old)), out.constant(momentum, F32)
            )
            running.append(out.op("Add", kept, out.op("Mul", new, out.constant(1 - momentum, F32))))
            self.updated[old] = result
        return [y, *running, centre, inverse]


def _sums_leading_axes(node: ir.Node) -> bool:
    """As the gradient of a bias does."""
    if node.op_type != "ReduceSum" or dtype(node.outputs[0]) != F32:
        return False
    axes = list(attributes(node).get("axes", ()))
    return 0 < len(axes) < len(dims(operands(node)[0])) and axes == list(range(len(axes)))
