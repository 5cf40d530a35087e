"""Round half values as the device does, and notice values that leave the device's range.

A `Watch` measures every result that could saturate, so it can name the layer. A `Tripwire` is
cheaper than saturating at all: it lets an overflow become infinite, and looks for infinities only
where they would vanish. Its run is then void, and is made again under a `Watch`.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from ipu_bridge.base.dtypes import F16, F32, F64, HALF_MAX, Array, Dims, DType
from ipu_bridge.dialect.marks import Origin
from ipu_bridge.dialect.standard import StandardGraph
from ipu_bridge.dialect.values import dtype, origins
from ipu_bridge.runtime.simulator.flattening import is_flattened
from ipu_bridge.runtime.simulator.overflow import (
    ROUNDING_MARGIN,
    adds_zeros_and_infinities,
    masking_nodes,
    spreading_reader,
)

_SATURATES = (
    "%s %r saturated: it reached %.6g, and half precision stops at ±65504, so results may be "
    'wrong. Use precision="auto" with such inputs as example_inputs, or keep_fp32.'
)
_GRADIENT_SATURATES = (
    "A gradient of %s %r saturated: it reached %.6g, and half precision stops at ±65504. "
    "Lower loss_scale, or use keep_fp32."
)
_WRAPS = (
    "%s %r wrapped around: it reached %.12g, and the device holds 64-bit integers in 32 bits, so "
    "results may be wrong. Compute that part on the host."
)
# In these kernels, a step's overflow always reaches the result.
_STEPS_SPREAD_INFINITY = ("Gemm", "GroupNormalization")
# These saturate only at their result, which then has the right sign.
_ROUNDED_ONCE = ("Add", "Sub", "Mul", "Div", "Pow", "Exp", "Cast", "MatMul", "Conv", "ReduceProd")
_log = logging.getLogger("ipu_bridge")

# Writes the condition that holds where an infinite result is a true one, and not an overflow.
TrulyInfinite = Callable[[], str] | None


class Tripped(Exception):
    """A run under a `Tripwire` met a value that is not finite, and its results are void."""


class _Graph(StandardGraph):
    """ONNX Runtime would take all measurements last, and keep every tensor until then."""

    runs_in_written_order = False

    def _open(self, model: onnx.ModelProto, options: ort.SessionOptions) -> ort.InferenceSession:
        if self.runs_in_written_order:
            options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        return super()._open(model, options)


class Rounding:
    """Writes half precision's rounding into the graph `out`, and notices nothing."""

    def __init__(self) -> None:
        self.out = _Graph()

    def rounded(self, name: str) -> str:
        """For a value that cannot overflow."""
        return self.out.cast(self.out.cast(name, F16), F32)

    def clamped(self, name: str, truly_infinite: TrulyInfinite = None) -> str:
        """For a value whose saturating does no harm."""
        out = self.out
        clipped = out.op("Clip", name, out.constant(-HALF_MAX, F32), out.constant(HALF_MAX, F32))
        if truly_infinite:
            clipped = out.op("Where", truly_infinite(), name, clipped)
        return self.rounded(clipped)

    def saturated(
        self, node: ir.Node, name: str, truly_infinite: TrulyInfinite, is_step: bool = False
    ) -> str:
        """For a node's result, or for a step inside its kernel."""
        return self.clamped(name, truly_infinite)

    def noise(self, seeds: Sequence[int]) -> dict[str, Array]:
        """The inputs that the rounding needs for one run."""
        return {}

    def written(self, value: ir.Value, name: str) -> None:
        """Called for each finished result."""

    def measurements(self) -> dict[str, tuple[str, DType, Dims]]:
        """What was measured so far: for each, the operator that joins two trips', and its type."""
        return {}

    def rename(self, names: Mapping[str, str]) -> None:
        """Measurements in the body of a loop are replaced by those over all its trips."""

    def expect_body(self, nodes: Sequence[ir.Node]) -> None:
        """Called with the nodes of a loop's body, before they are written."""

    def must_fit(self, layer: Origin, exact: str, element: DType) -> None:
        """`exact` is an integer result computed in float64, which the device holds as `element`."""


class _Limit(NamedTuple):
    """The range that a tensor should stay strictly inside."""

    extremes: tuple[str, str]
    low: float
    high: float
    message: str
    layer: Origin


class Watch(Rounding):
    """Warns of the first layer that leaves its range. `given` has the warnings not to repeat."""

    def __init__(self, given: set[str]) -> None:
        super().__init__()
        self._given = given
        self._limits: dict[DType, list[_Limit]] = {}
        self._bounds: list[tuple[Array, Array]] = []
        self._harmless: set[ir.Node] = set()
        self._message = _SATURATES

    def expect(self, nodes: Sequence[ir.Node], are_gradients: bool) -> None:
        """Called with the nodes that are written next."""
        self._harmless = set()
        self._message = _GRADIENT_SATURATES if are_gradients else _SATURATES
        self.expect_body(nodes)

    def expect_body(self, nodes: Sequence[ir.Node]) -> None:
        self._harmless |= masking_nodes(nodes) | {
            node
            for node in nodes
            if dtype(node.outputs[0]) == F16
            and node.op_type in _ROUNDED_ONCE
            and is_flattened(node.outputs[0])
        }

    def measurements(self) -> dict[str, tuple[str, DType, Dims]]:
        return {
            name: (join, element, (1,))
            for element, limits in self._limits.items()
            for limit in limits
            for name, join in zip(limit.extremes, ("Min", "Max"), strict=True)
        }

    def rename(self, names: Mapping[str, str]) -> None:
        for limits in self._limits.values():
            for index, limit in enumerate(limits):
                low, high = (names.get(name, name) for name in limit.extremes)
                limits[index] = limit._replace(extremes=(low, high))

    def saturated(
        self, node: ir.Node, name: str, truly_infinite: TrulyInfinite, is_step: bool = False
    ) -> str:
        if node not in self._harmless:
            out, edge, finite = self.out, HALF_MAX + ROUNDING_MARGIN, name
            if truly_infinite:
                finite = out.op("Where", truly_infinite(), out.constant(0, F32), name)
            limit = _Limit(self._extremes(finite), -edge, edge, self._message, origins(node)[0])
            self._limits.setdefault(F32, []).append(limit)
            out.runs_in_written_order = True
        return self.clamped(name, truly_infinite)

    def must_fit(self, layer: Origin, exact: str, element: DType) -> None:
        held = np.iinfo(element)
        limit = _Limit(self._extremes(exact), held.min - 1, held.max + 1, _WRAPS, layer)
        self._limits.setdefault(F64, []).append(limit)

    def outputs(self) -> list[str]:
        """Write the outputs that `review` takes. It is called after the last node."""
        names, self._bounds = [], []
        for element, limits in self._limits.items():
            extremes = [name for limit in limits for name in limit.extremes]
            joined = self.out.op("Concat", *extremes, axis=0)
            names.append(self.out.output(joined, element, (len(extremes),)))
            lows, highs = np.repeat([(limit.low, limit.high) for limit in limits], 2, axis=0).T
            self._bounds.append((lows, highs))
        return names

    def review(self, outputs: Sequence[Array]) -> None:
        groups = zip(outputs, self._bounds, self._limits.values(), strict=True)
        for extremes, (lows, highs), limits in groups:
            if (outside := (extremes <= lows) | (extremes >= highs)).any():
                first = int(outside.argmax())
                *_, message, layer = limits[first // 2]
                if message not in self._given:
                    self._given.add(message)
                    _log.warning(message, layer.op_type, layer.name, extremes[first])

    def _extremes(self, name: str) -> tuple[str, str]:
        flat = self.out.reshape(name, [-1])
        return self.out.op("ReduceMin", flat), self.out.op("ReduceMax", flat)


class Tripwire(Watch):
    """Gives the results of a `Watch` while every value is finite, and raises `Tripped` if not."""

    def __init__(self, given: set[str]) -> None:
        super().__init__(given)
        self._sums: list[str] = []
        self._may_be_infinite: set[ir.Node | None] = set()

    @property
    def is_set(self) -> bool:
        return bool(self._sums)

    def saturated(
        self, node: ir.Node, name: str, truly_infinite: TrulyInfinite, is_step: bool = False
    ) -> str:
        if node in self._harmless:
            is_exact = adds_zeros_and_infinities(node)
            return name if is_exact else self.clamped(name, truly_infinite)
        name = self.rounded(name)
        if is_step and node.op_type not in _STEPS_SPREAD_INFINITY:
            self._must_be_finite(name)
        else:
            self._may_be_infinite.add(node)
        return name

    def written(self, value: ir.Value, name: str) -> None:
        if value.producer() in self._may_be_infinite:
            if (reader := spreading_reader(value, self._harmless)) is not None:
                self._may_be_infinite.add(reader)
            elif value.uses() or value.is_graph_output() or value.index() == 0:
                self._must_be_finite(name)

    def measurements(self) -> dict[str, tuple[str, DType, Dims]]:
        return super().measurements() | dict.fromkeys(self._sums, ("Add", F32, ()))

    def rename(self, names: Mapping[str, str]) -> None:
        super().rename(names)
        self._sums = [names.get(name, name) for name in self._sums]

    def outputs(self) -> list[str]:
        total = [self.out.output(self.out.op("Sum", *self._sums), F32, ())] if self._sums else []
        return [*super().outputs(), *total]

    def review(self, outputs: Sequence[Array]) -> None:
        if self._sums and not np.isfinite(outputs[-1]):
            raise Tripped
        super().review(outputs[: len(self._limits)])

    def _must_be_finite(self, name: str) -> None:
        """A sum of finite half values is far inside float32's range."""
        self._sums.append(self.out.op("ReduceSum", name, keepdims=0))
        self.out.runs_in_written_order = True
