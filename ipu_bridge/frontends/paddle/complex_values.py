"""Complex tensors, which neither ONNX's operators nor the IPU have, as pairs of real ones."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import DType
from ipu_bridge.dialect.values import constant, dtype
from ipu_bridge.errors import Refusal
from ipu_bridge.frontends.paddle.emitter import Emitter
from ipu_bridge.frontends.paddle.registry import RULES

_Function = TypeVar("_Function", bound=Callable[..., Any])

AS_REAL_WAY_OUT = "Pass it as a real tensor, with paddle.as_real and paddle.as_complex."

# Operators that only move or add elements, so that their usual rule serves for each part.
_PART_BY_PART = frozenset(
    [
        *("assign", "share_data", "reshape", "flatten", "squeeze", "unsqueeze", "transpose"),
        *("concat", "stack", "unbind", "unstack", "expand", "tile", "flip", "roll", "where"),
        *("slice", "strided_slice", "gather", "gather_nd", "index_select", "take_along_axis"),
        *("split", "split_with_num", "frame", "overlap_add", "add_n", "sum", "mean", "cumsum"),
    ]
)
_COMPLEX_RULES: dict[str, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Complex:
    """The parts have the same shape and dtype."""

    real: ir.Value
    imag: ir.Value


def complex_rule(*op_types: str) -> Callable[[_Function], _Function]:
    """Convert these operators where an operand or a result is complex."""

    def register(function: _Function) -> _Function:
        _COMPLEX_RULES.update(dict.fromkeys(op_types, function))
        return function

    return register


def find_complex_rule(op_type: str) -> Callable[..., Any]:
    if op_type in _PART_BY_PART:
        return _part_by_part(RULES[op_type])
    if op_type not in _COMPLEX_RULES:
        raise Refusal(
            "this Paddle operator is not supported on complex tensors",
            "Write it with their real and imaginary parts.",
        )
    return _COMPLEX_RULES[op_type]


def part_dtype(element: DType) -> DType:
    return np.finfo(element).dtype if element.kind == "c" else element


def as_complex(g: Emitter, x: ir.Value | Complex) -> Complex:
    if isinstance(x, Complex):
        return x
    if dtype(x).kind != "c":
        zeros = g.op("Expand", g.const(0, dtype(x)), g.op("Shape", x))
        zeros.shape = x.shape
        return Complex(x, zeros)
    if (data := constant(x)) is None:
        raise Refusal(f"the model's input {x.name!r} is complex", AS_REAL_WAY_OUT)
    return Complex(g.const(data.real.copy()), g.const(data.imag.copy()))


@functools.cache
def _part_by_part(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def on_parts(g: Emitter, *operands: Any, **attributes: Any) -> Any:
        if "dtype" in attributes:
            attributes["dtype"] = None
        split = [_parts(g, operand) for operand in operands]
        real, imag = (function(g, *part, **attributes) for part in zip(*split, strict=True))
        if isinstance(real, tuple):  # the later results are for Paddle's backward pass
            real, imag = real[0], imag[0]
        return list(map(Complex, real, imag)) if isinstance(real, list) else Complex(real, imag)

    return on_parts


def _parts(g: Emitter, operand: Any) -> tuple[Any, Any]:
    """Axes, indices and conditions are the same for both parts."""
    if isinstance(operand, list):
        split = [_parts(g, item) for item in operand]
        return [real for real, _ in split], [imag for _, imag in split]
    is_data = isinstance(operand, ir.Value) and dtype(operand).kind not in "biu"
    if is_data or isinstance(operand, Complex):
        z = as_complex(g, operand)
        return z.real, z.imag
    return operand, operand
