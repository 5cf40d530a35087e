"""Operators that broadcast their operands and compute each element alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import (
    BOOL,
    DEVICE_DTYPES,
    F32,
    I32,
    Array,
    Dims,
    DType,
)
from ipu_bridge.dialect.operators import axis_rules
from ipu_bridge.dialect.operators.record import (
    FLAG,
    FLOATS,
    GRAPHCORE,
    NUMBERS,
    SAME_IN_ONNX,
    Family,
    Gradient,
    KernelKind,
    Meaning,
    Numerics,
    Operator,
    Results,
)
from ipu_bridge.dialect.shapes import (
    broadcast,
)
from ipu_bridge.dialect.standard import StandardGraph
from ipu_bridge.dialect.values import dims
from ipu_bridge.errors import Refusal


def _broadcast_shape(*inputs: ir.Value | None, **_: Any) -> Dims:
    return broadcast(*[dims(value) for value in inputs if value is not None])


def _tanh_gelu(out: StandardGraph, _: Dims, x: str) -> str:
    """Written as x / (1 + exp(-2u)), since ONNX Runtime's 1 + tanh(u) loses the negative tail."""
    gain = -2 * np.sqrt(2 / np.pi)
    cubic, linear, one = (out.constant(c, F32) for c in (0.044715 * gain, gain, 1))
    slope = out.op("Add", out.op("Mul", out.op("Mul", x, x), cubic), linear)
    return out.op("Div", x, out.op("Add", out.op("Exp", out.op("Mul", x, slope)), one))


def _erf_gelu(out: StandardGraph, _: Dims, x: str) -> str:
    return out.op("Gelu", x)


def _swish(out: StandardGraph, _: Dims, x: str) -> str:
    return out.op("Mul", x, out.op("Sigmoid", x))


def _round(out: StandardGraph, _: Dims, x: str) -> str:
    return out.op("Round", x)


def _log1p(out: StandardGraph, _: Dims, x: str) -> str:
    """Near zero, the logarithm is corrected for what the sum 1 + x rounded away."""
    one = out.constant(1, F32)
    total = out.op("Add", x, one)
    plain = out.op("Log", total)
    excess = out.op("Div", out.op("Sub", out.op("Sub", total, one), x), total)
    near_zero = out.op("Less", out.op("Abs", x), one)
    return out.op("Where", near_zero, out.op("Sub", plain, excess), plain)


def _expm1(out: StandardGraph, _: Dims, x: str) -> str:
    """Written as tanh(x / 2) (exp(x) + 1) near zero, where exp(x) - 1 cancels."""
    one, power = out.constant(1, F32), out.op("Exp", x)
    tangent = out.op("Tanh", out.op("Mul", x, out.constant(0.5, F32)))
    precise = out.op("Mul", tangent, out.op("Add", power, one))
    near_zero = out.op("Less", out.op("Abs", x), one)
    return out.op("Where", near_zero, precise, out.op("Sub", power, one))


def _need_integer_divisor(b: Array) -> None:
    if b.dtype.kind != "f" and not b.all():
        raise Refusal("it divides an integer by zero")


def _divide(a: Array, b: Array) -> Array:
    _need_integer_divisor(b)
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _modulo(a: Array, b: Array, fmod: int = 0) -> Array:
    _need_integer_divisor(b)
    return np.fmod(a, b) if fmod else np.mod(a, b)


def _clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    return np.clip(x, low, high)


def _cast(x: Array, to: int) -> Array:
    return x.astype(ir.DataType(to).numpy())


def _relu(x: Array) -> Array:
    return np.maximum(x, 0)


def _elementwise(
    dtypes: frozenset[DType],
    roles: str,
    kernel: KernelKind,
    results: Results,
    gradient: Gradient,
    numerics: Numerics,
    numpy: Callable[..., Any] | None,
    *,
    attributes: Mapping[str, Any] | None = None,
    optional: int = 0,
    result_dtype: DType | None = None,
    domain: str = "",
    standard: Meaning | None = SAME_IN_ONNX,
) -> Operator:
    """The keywords say how the operator's form differs from a plain function of ONNX."""
    return Operator(
        domain=domain,
        dtypes=dtypes,
        roles=roles,
        optional=optional,
        may_be_empty=(),
        attributes=attributes or {},
        restrictions=None,
        shapes=_broadcast_shape,
        result_dtypes=(result_dtype,),
        standard=standard,
        numpy=numpy,
        family=Family.ELEMENTWISE,
        kernel=kernel,
        axes=axis_rules.broadcasting,
        gradient=gradient,
        results=results,
        numerics=numerics,
        carries_infinity=results is not Results.BOUNDED,
        in_place=True,
        pure=True,
    )


def _function(
    results: Results, numerics: Numerics, numpy: Callable[..., Any] | None, **form: Any
) -> Operator:
    """A differentiable function of one float that is slow to compute."""
    return _elementwise(
        FLOATS, "d", KernelKind.FUNCTION, results, Gradient.RULE, numerics, numpy, **form
    )


def _piecewise_linear(
    dtypes: frozenset[DType],
    roles: str,
    results: Results,
    numerics: Numerics,
    numpy: Callable[..., Any] | None,
    **form: Any,
) -> Operator:
    """A differentiable operator that is fast, because it is linear in each operand, in pieces."""
    return _elementwise(
        dtypes, roles, KernelKind.MAP, results, Gradient.RULE, numerics, numpy, **form
    )


def _step(
    dtypes: frozenset[DType], numerics: Numerics, numpy: Callable[..., Any], **form: Any
) -> Operator:
    """A piecewise constant function."""
    return _elementwise(
        dtypes, "d", KernelKind.MAP, Results.EXACT, Gradient.ZERO, numerics, numpy, **form
    )


def _predicate(
    dtypes: frozenset[DType], roles: str, numerics: Numerics, numpy: Callable[..., Any]
) -> Operator:
    return _elementwise(
        dtypes,
        roles,
        KernelKind.MAP,
        Results.EXACT,
        Gradient.NONE,
        numerics,
        numpy,
        result_dtype=BOOL,
    )


def _logical(roles: str, numpy: Callable[..., Any]) -> Operator:
    return _elementwise(
        frozenset({BOOL}), roles, KernelKind.MAP, Results.EXACT, Gradient.NONE, Numerics.NONE, numpy
    )


def _bitwise(roles: str, numpy: Callable[..., Any]) -> Operator:
    """It is not exact: on a narrower integer held as int32, the result must be wrapped."""
    return _elementwise(
        frozenset({I32}),
        roles,
        KernelKind.MAP,
        Results.MAY_OVERFLOW,
        Gradient.NONE,
        Numerics.NONE,
        numpy,
        domain=GRAPHCORE,
    )


def _slow_binary(
    dtypes: frozenset[DType], numerics: Numerics, numpy: Callable[..., Any], **form: Any
) -> Operator:
    return _elementwise(
        dtypes,
        "dd",
        KernelKind.FUNCTION,
        Results.MAY_OVERFLOW,
        Gradient.RULE,
        numerics,
        numpy,
        **form,
    )


_EXACT, _BOUNDED = Results.EXACT, Results.BOUNDED
_NO_OVERFLOW, _MAY_OVERFLOW = Results.NO_OVERFLOW, Results.MAY_OVERFLOW
_PLAIN, _ORDERS, _MASKS = Numerics.NONE, Numerics.ORDERS, Numerics.PASSES_MASKS
_MAGNITUDE, _NEAR_ZERO = Numerics.KEEPS_MAGNITUDE, Numerics.POLE_AT_ZERO
_NEAR_ONE, _PERIODIC = Numerics.POLE_AT_ONE, Numerics.PERIODIC
_ROUNDS, _COMPARES = Numerics.ROUNDS, Numerics.COMPARES
_ONLY_F32 = frozenset({F32})
_ALPHA = {"alpha": float}

OPERATORS = {
    "Acos": _function(_MAY_OVERFLOW, _NEAR_ONE, None),
    "Acosh": _function(_MAY_OVERFLOW, _NEAR_ONE, None),
    "Asin": _function(_MAY_OVERFLOW, _NEAR_ONE, None),
    "Asinh": _function(_MAY_OVERFLOW, _PLAIN, None),
    "Atan": _function(_MAY_OVERFLOW, _PLAIN, None),
    "Atanh": _function(_MAY_OVERFLOW, _NEAR_ONE, None),
    "Cosh": _function(_MAY_OVERFLOW, _PLAIN, None),
    "Sinh": _function(_MAY_OVERFLOW, _PLAIN, None),
    "Tan": _function(_MAY_OVERFLOW, _PERIODIC, None),
    "Softplus": _function(_MAY_OVERFLOW, _MAGNITUDE, None),
    "Erf": _function(_BOUNDED, _PLAIN, None),
    "Sigmoid": _function(_BOUNDED, _PLAIN, None),
    "Softsign": _function(_BOUNDED, _PLAIN, None),
    "Tanh": _function(_BOUNDED, _PLAIN, None),
    "Cos": _function(_BOUNDED, _PERIODIC, np.cos),
    "Sin": _function(_BOUNDED, _PERIODIC, np.sin),
    "Exp": _function(_MAY_OVERFLOW, _PLAIN, np.exp),
    "Log": _function(_NO_OVERFLOW, _NEAR_ZERO, np.log),
    "Expm1": _function(_MAY_OVERFLOW, _PLAIN, np.expm1, domain=GRAPHCORE, standard=_expm1),
    "Log1p": _function(_NO_OVERFLOW, _NEAR_ONE, np.log1p, domain=GRAPHCORE, standard=_log1p),
    "Reciprocal": _function(_MAY_OVERFLOW, _MAGNITUDE | _NEAR_ZERO, np.reciprocal),
    "Sqrt": _function(_NO_OVERFLOW, _MAGNITUDE | _NEAR_ZERO, np.sqrt),
    "Elu": _function(_MAY_OVERFLOW, _MAGNITUDE, None, attributes=_ALPHA),
    "Selu": _function(_MAY_OVERFLOW, _MAGNITUDE, None, attributes={**_ALPHA, "gamma": float}),
    "Gelu": _function(_NO_OVERFLOW, _MAGNITUDE, None, domain=GRAPHCORE, standard=_tanh_gelu),
    "GeluErf": _function(_NO_OVERFLOW, _MAGNITUDE, None, domain=GRAPHCORE, standard=_erf_gelu),
    "Swish": _function(_NO_OVERFLOW, _MAGNITUDE, None, domain=GRAPHCORE, standard=_swish),
    "Div": _slow_binary(NUMBERS, _PLAIN, _divide),
    "Mod": _slow_binary(NUMBERS, _ROUNDS, _modulo, attributes={"fmod": FLAG}),
    "Pow": _slow_binary(FLOATS, _MAGNITUDE, np.power),
    "Add": _piecewise_linear(NUMBERS, "dd", _MAY_OVERFLOW, _MAGNITUDE | _MASKS, np.add),
    "Sub": _piecewise_linear(NUMBERS, "dd", _MAY_OVERFLOW, _MAGNITUDE | _MASKS, np.subtract),
    "Mul": _piecewise_linear(NUMBERS, "dd", _MAY_OVERFLOW, _MASKS, np.multiply),
    "Neg": _piecewise_linear(NUMBERS, "d", _EXACT, _MAGNITUDE | _MASKS, np.negative),
    "Abs": _piecewise_linear(NUMBERS, "d", _EXACT, _MAGNITUDE, np.abs),
    "Relu": _piecewise_linear(FLOATS, "d", _EXACT, _MAGNITUDE, _relu),
    "LeakyRelu": _piecewise_linear(FLOATS, "d", _MAY_OVERFLOW, _MAGNITUDE, None, attributes=_ALPHA),
    "ThresholdedRelu": _piecewise_linear(
        FLOATS, "d", _MAY_OVERFLOW, _MAGNITUDE, None, attributes=_ALPHA
    ),
    "HardSigmoid": _piecewise_linear(
        FLOATS, "d", _BOUNDED, _PLAIN, None, attributes={**_ALPHA, "beta": float}
    ),
    "Clip": _piecewise_linear(
        _ONLY_F32, "dff", _MAY_OVERFLOW, _MAGNITUDE | _MASKS, _clip, optional=2
    ),
    "Max": _piecewise_linear(FLOATS, "dd", _EXACT, _ORDERS | _MAGNITUDE | _MASKS, np.maximum),
    "Min": _piecewise_linear(FLOATS, "dd", _EXACT, _ORDERS | _MAGNITUDE | _MASKS, np.minimum),
    "Where": _piecewise_linear(NUMBERS, "cdd", _EXACT, _MAGNITUDE | _MASKS, np.where),
    # The result has the dtype that `to` names.
    "Cast": _piecewise_linear(
        DEVICE_DTYPES, "d", _MAY_OVERFLOW, _MAGNITUDE | _MASKS, _cast, attributes={"to": int}
    ),
    "Ceil": _step(FLOATS, _ROUNDS, np.ceil),
    "Floor": _step(FLOATS, _ROUNDS, np.floor),
    "NearbyInt": _step(FLOATS, _ROUNDS, np.rint, domain=GRAPHCORE, standard=_round),
    "Sign": _step(NUMBERS, _COMPARES, np.sign),
    "Equal": _predicate(NUMBERS | {BOOL}, "dd", _COMPARES, np.equal),
    "Less": _predicate(NUMBERS, "dd", _ORDERS | _COMPARES, np.less),
    "Greater": _predicate(NUMBERS, "dd", _ORDERS | _COMPARES, np.greater),
    "IsNaN": _predicate(FLOATS, "d", _PLAIN, np.isnan),
    "IsInf": _predicate(_ONLY_F32, "d", _PLAIN, np.isinf),
    "Not": _logical("d", np.logical_not),
    "And": _logical("dd", np.logical_and),
    "Or": _logical("dd", np.logical_or),
    "BitwiseNot": _bitwise("d", np.invert),
    "BitwiseAnd": _bitwise("dd", np.bitwise_and),
    "BitwiseOr": _bitwise("dd", np.bitwise_or),
    "BitwiseXor": _bitwise("dd", np.bitwise_xor),
}
