"""The kernels whose results differ from their operator's exact result, rounded once.

Each is written in the steps that the source of PopART or PopLibs 3.4 takes. The lowering avoids
the harmful ones, but saved executables may hold them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F16, F32, HALF_MAX, I64
from ipu_bridge.dialect.values import attributes, dims, dtype, operands
from ipu_bridge.runtime.simulator.watch import Rounding, TrulyInfinite

_SELU_ALPHA, _SELU_GAMMA = 1.67326319217681, 1.05070102214813


class _Steps:
    """Writes one node's steps, each rounded to the node's dtype. Numbers become constants."""

    def __init__(self, rounding: Rounding, node: ir.Node, may_be_infinite: bool) -> None:
        self.out, self._rounding, self._node = rounding.out, rounding, node
        self.shape, self.result_shape = dims(operands(node)[0]), dims(node.outputs[0])
        self._is_half = dtype(node.outputs[0]) == F16
        self._may_be_infinite = may_be_infinite

    def number(self, value: float) -> str:
        held = np.float16(min(value, HALF_MAX)) if self._is_half else value
        return self.out.constant(held, F32)

    def exact(self, op_type: str, *inputs: str | float, **attrs: Any) -> str:
        """A step that needs no rounding, or whose result stays in float32."""
        names = [x if isinstance(x, str) else self.number(x) for x in inputs]
        return self.out.op(op_type, *names, **attrs)

    def rounded(self, op_type: str, *inputs: str | float, **attrs: Any) -> str:
        """A step that cannot overflow, or whose overflow the next step saturates."""
        return self.round(self.exact(op_type, *inputs, **attrs))

    def round(self, y: str) -> str:
        return self._rounding.rounded(y) if self._is_half else y

    def saturated(self, op_type: str, *inputs: str | float, **attrs: Any) -> str:
        y = self.exact(op_type, *inputs, **attrs)
        return self.saturate(y, self._truly_infinite(op_type, inputs[0], y))

    def saturate(self, y: str, infinite: TrulyInfinite = None) -> str:
        if not self._is_half:
            return y
        return self._rounding.saturated(self._node, y, infinite, is_step=True)

    def clamped(self, op_type: str, *inputs: str | float) -> str:
        """A step that saturates in ordinary use, without harm to the result."""
        y = self.exact(op_type, *inputs)
        if not self._is_half:
            return y
        return self._rounding.clamped(y, self._truly_infinite(op_type, inputs[0], y))

    def last_axis(self) -> str:
        return self.out.ints([-1])

    def _truly_infinite(self, op_type: str, x: str | float, y: str) -> TrulyInfinite:
        """Exp can overflow even float32 on a finite operand; that saturates too."""
        if not self._may_be_infinite:
            return None
        return lambda: self.exact("IsInf", x if op_type == "Exp" else y)


def _softmax(s: _Steps, x: str, *, axis: int) -> str:
    # A difference that overflows gives a power of 0, whether or not it saturates.
    shifted = s.rounded("Sub", x, s.exact("ReduceMax", x, s.last_axis()))
    powers = s.rounded("Exp", shifted)
    share = s.rounded("Reciprocal", s.exact("ReduceSum", powers, s.last_axis()))
    return s.rounded("Mul", powers, share)


def _log_softmax(s: _Steps, x: str, *, axis: int) -> str:
    shifted = s.saturated("Sub", x, s.exact("ReduceMax", x, s.last_axis()))
    total = s.exact("ReduceSum", s.rounded("Exp", shifted), s.last_axis())
    return s.saturated("Sub", shifted, s.rounded("Log", total))


def _gemm(s: _Steps, a: str, b: str, bias: str = "", **attrs: int) -> str:
    return _biased(s, s.exact("Gemm", a, b, **attrs), bias)


def _biased(s: _Steps, product: str, bias: str) -> str:
    if not bias:
        return s.saturate(product)
    return s.saturated("Add", s.round(product), bias)


def _group_norm(
    s: _Steps, x: str, scale: str, bias: str, *, num_groups: int, epsilon: float
) -> str:
    """The variance and epsilon stay in float32. The mean and the inverse deviation do not."""
    out, size = s.out, math.prod(s.shape[1:]) // num_groups
    rows = out.reshape(x, [-1, size])
    centred = s.saturated("Sub", rows, s.rounded("ReduceMean", rows, s.last_axis()))
    squares = s.exact("ReduceSumSquare", centred, s.last_axis())
    variance = s.exact("Div", squares, out.constant(size, F32))
    deviation = s.exact("Sqrt", s.exact("Add", variance, out.constant(epsilon, F32)))
    # A constant row, as of padding, has a huge inverse deviation that only multiplies zeros.
    normal = s.rounded("Mul", centred, s.clamped("Reciprocal", deviation))
    per_channel = [-1] + [1] * (len(s.shape) - 2)
    scaled = s.rounded("Mul", out.reshape(normal, s.shape), out.reshape(scale, per_channel))
    return s.saturated("Add", scaled, out.reshape(bias, per_channel))


def _mean(s: _Steps, x: str, *, axes: Sequence[int], keepdims: int) -> str:
    total = s.saturated("ReduceSum", x, s.out.ints(axes), keepdims=keepdims)
    return s.rounded("Div", total, math.prod(s.shape[axis] for axis in axes))


def _average_pool(
    s: _Steps, x: str, *, kernel_shape: Sequence[int], strides: Sequence[int], pads: Sequence[int]
) -> str:
    """A running sum. Its terms are scaled first, unless padding makes the windows' counts vary."""
    out, spatial = s.out, len(kernel_shape)
    if tuple(kernel_shape) == s.shape[2:] and not any(pads):
        return s.rounded("GlobalAveragePool", x)
    axes, steps = out.ints(range(2, 2 + spatial)), out.ints(strides)
    spans = (np.array(s.result_shape[2:]) - 1) * strides + 1

    def window_sums(planes: str) -> str:
        padded = s.exact("Pad", planes, out.ints([0, 0, *pads[:spatial], 0, 0, *pads[spatial:]]))
        total = s.number(0)
        for tap in itertools.product(*map(range, kernel_shape)):
            term = s.exact("Slice", padded, out.ints(tap), out.ints(spans + tap), axes, steps)
            total = s.saturated("Add", total, term)
        return total

    if not any(pads):
        return window_sums(s.exact("Mul", x, 1 / math.prod(kernel_shape)))
    counts = window_sums(out.constant(np.ones((1, 1, *s.shape[2:]), F32)))
    return s.rounded("Div", window_sums(x), counts)


def _softplus(s: _Steps, x: str) -> str:
    power = s.rounded("Exp", s.exact("Neg", s.exact("Abs", x)))
    return s.rounded("Add", s.exact("Relu", x), s.rounded("Log", s.rounded("Add", power, 1)))


def _elu(s: _Steps, x: str, *, alpha: float = 1.0) -> str:
    curve = s.clamped("Mul", s.rounded("Sub", s.clamped("Exp", x), 1), alpha)
    # Less is false for the NaN of an infinite power times an alpha of 0.
    below = s.exact("Where", s.exact("Less", curve, 0), curve, 0)
    return s.rounded("Add", s.exact("Relu", x), below)


def _selu(s: _Steps, x: str, *, alpha: float = _SELU_ALPHA, gamma: float = _SELU_GAMMA) -> str:
    return s.saturated("Mul", _elu(s, x, alpha=alpha), gamma)


def _sinh(s: _Steps, x: str) -> str:
    power = s.saturated("Exp", x)
    return s.rounded("Mul", s.rounded("Sub", power, s.saturated("Reciprocal", power)), 0.5)


def _cosh(s: _Steps, x: str) -> str:
    total = s.saturated("Add", s.saturated("Exp", x), s.saturated("Exp", s.exact("Neg", x)))
    return s.rounded("Mul", total, 0.5)


def _log_of_sum_with_root(s: _Steps, x: str, offset: float) -> str:
    root = s.rounded("Sqrt", s.rounded("Add", s.saturated("Mul", x, x), offset))
    return s.rounded("Log", s.saturated("Add", x, root))


def _asinh(s: _Steps, x: str) -> str:
    return _log_of_sum_with_root(s, x, 1)


def _acosh(s: _Steps, x: str) -> str:
    return _log_of_sum_with_root(s, x, -1)


def _atanh(s: _Steps, x: str) -> str:
    ratio = s.saturated("Div", s.rounded("Add", x, 1), s.rounded("Sub", 1, x))
    return s.rounded("Mul", s.rounded("Log", ratio), 0.5)


def _tan(s: _Steps, x: str) -> str:
    return s.saturated("Div", s.rounded("Sin", x), s.rounded("Cos", x))


def _acos(s: _Steps, x: str) -> str:
    return s.rounded("Sub", math.pi / 2, s.rounded("Asin", x))


def _cumulative_sum(s: _Steps, x: str, axis: str, **attrs: int) -> str:
    """A product with a triangle of ones: a term that a sum leaves out is multiplied by zero."""
    out = s.out
    is_poison = out.cast(s.exact("IsNaN", s.exact("Mul", x, 0)), I64)
    in_row = s.exact("ReduceSum", is_poison, out.reshape(axis, [1]))
    leaves_out_poison = s.exact("Less", s.exact("CumSum", is_poison, axis, **attrs), in_row)
    return s.exact("Where", leaves_out_poison, math.nan, s.exact("CumSum", x, axis, **attrs))


def _top_k(s: _Steps, x: str, k: str, *, axis: int, largest: int = 1) -> list[str]:
    """The device promises no order of equal elements, so here it is the opposite of ONNX's."""
    out, length = s.out, s.shape[axis]
    backwards = s.exact("Slice", x, *(out.ints([n]) for n in (-1, -length - 1, axis, -1)))
    values, positions = out.multi("TopK", 2, backwards, k, axis=axis, largest=largest)
    return [values, s.exact("Sub", out.constant(length - 1, I64), positions)]


_Kernel = Callable[..., str | list[str]]

_IN_ANY_DTYPE: dict[str, _Kernel] = {
    "Acosh": _acosh,
    "Asinh": _asinh,
    "Atanh": _atanh,
    "CumSum": _cumulative_sum,
    "Elu": _elu,
    "Selu": _selu,
    "Sinh": _sinh,
    "Softplus": _softplus,
    "TopK": _top_k,
}
# In float32, ONNX Runtime's own kernels for the others are as close to the device as these steps.
_IN_HALF: dict[str, _Kernel] = {
    **_IN_ANY_DTYPE,
    "Acos": _acos,
    "AveragePool": _average_pool,
    "Cosh": _cosh,
    "Gemm": _gemm,
    "GroupNormalization": _group_norm,
    "LogSoftmax": _log_softmax,
    "ReduceMean": _mean,
    "Softmax": _softmax,
    "Tan": _tan,
}


def finished_gemm(rounding: Rounding, node: ir.Node, product: str, bias: str = "") -> str:
    """The rest of a half Gemm, after its exact product."""
    return _biased(_Steps(rounding, node, may_be_infinite=False), product, bias)


def in_steps(
    rounding: Rounding, node: ir.Node, inputs: Sequence[str], may_be_infinite: bool
) -> list[str] | None:
    """Write a node as its kernel computes it, rounding included. None if it has no such steps."""
    kernels = _IN_HALF if dtype(node.outputs[0]) == F16 else _IN_ANY_DTYPE
    if node.op_type not in kernels:
        return None
    steps = _Steps(rounding, node, may_be_infinite)
    results = kernels[node.op_type](steps, *inputs, **attributes(node))
    return results if isinstance(results, list) else [results]
