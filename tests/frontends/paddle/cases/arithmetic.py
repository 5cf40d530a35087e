import numpy as np
import paddle

from . import bools, case, floats, ints, raw

X, Y, UNIT = floats(2, 3, 4), floats(3, 1, seed=1), floats(2, 3, low=0.1, high=0.9)
A, B = ints(3, 4, low=-9), np.int64([3, -3, 2, -5])
NAMES = "abs acos asin asinh atan atanh ceil cos cosh erf exp floor log reciprocal sign sin sinh "
NAMES += "sqrt tan tanh square rsqrt log2 log10 log1p expm1"
COMPARISONS = "equal not_equal less_than less_equal greater_than greater_equal"


def each(names, *operands):
    return [getattr(paddle, name)(*operands) for name in names.split()]


case("unary", lambda x: [*each(NAMES, x), paddle.acosh(x + 1)], UNIT)
case("near_zero", lambda x: each("log1p expm1", x), X * np.float32(1e-6))
case("rounding", lambda x: each("round trunc floor ceil", x * 3), X)
case(
    "ties",
    lambda x: [x.round(), x.round(1), (x * 20).round(-1)],
    np.float32([0.5, 1.5, -2.5, 3.14]),
    legacy=False,
)
case("scale", lambda x: [2 - x * 3, paddle.scale(x, 2.0, 1.0, bias_after_scale=False)], X)
case("scale_by_tensor", lambda x, s: paddle.scale(x, s), X, floats(1), free=())
case("integer_scale", lambda a: [a * 3 + 1, -a, paddle.increment(a.sum())], A)
case("pow", lambda x: [x**2, x**0.5, x**x, 2**x], UNIT)
case("clip", lambda x, a: [x.clip(-0.5, 0.3), x.clip(min=0), a.clip(max=2), a.clip(min=-1)], X, A)
case("clip_by_tensor", lambda x: paddle.clip(x, x.mean()), X)
case(
    "binary",
    lambda x, y: each("add subtract multiply divide maximum minimum atan2", x, y.expand_as(x)),
    X,
    Y,
    free=(),
)
case("broadcast", lambda x, y: [x + y, y / x, x % y, paddle.lerp(x, y, 0.3)], X, Y, free=())
case(
    "axis",
    lambda x, y: raw("elementwise_sub", {"X": x, "Y": y}, axis=1),
    X,
    floats(3),
    pir=False,
    free=(),
)
case(
    "axis_first_smaller",
    lambda x, y: raw("elementwise_mul", {"X": y, "Y": x}, axis=0),
    X,
    floats(2),
    pir=False,
)
case("remainder", lambda a, b: [a % b, a.abs() // b.abs()], A, B, free=())
case(
    "negative_division",
    lambda a, b: [a // b, a / b, paddle.divide(a, b, rounding_mode="trunc")],
    A,
    B,
    legacy=False,
    free=(),
)
case("float_floor_divide", lambda x, y: x // y, X, Y, legacy=False, free=())
case(
    "nan",
    lambda x: [*each("isnan isinf isfinite", x), *each("fmax fmin", x, x.flip(0))],
    np.float32([np.nan, np.inf, 1, 2]),
)
case("add_n", lambda x: paddle.add_n([x, x * x, x]), X)
case("compare", lambda a, b: each(COMPARISONS, a, b), A, B, free=())
for kind, operands in (("logical", (bools(3, 4), bools(3, 4, seed=1))), ("bitwise", (A, A[::-1]))):
    case(
        kind,
        lambda a, b, k=kind: [*each(f"{k}_and {k}_or {k}_xor", a, b), *each(f"{k}_not", a)],
        *operands,
    )
case(
    "masks",
    lambda x: [(x > 0) & ~(x > 1), paddle.where(x > 0, x, 2 * x), x.masked_fill(x < 0, 7)],
    X,
)
case("integer_rounding", lambda a: [a.round(-1), a.floor(), a.trunc()], A, legacy=False)
case("scaled_mask", lambda x: [(x > 0) + 1, (x > 0) * 2], X)
SPECIAL = np.float32([np.nan, np.inf, -np.inf, -0.0, 0.0, 1, 1.05, -2])
case(
    "copysign",
    lambda x: [paddle.copysign(x[5], x[1:]), x[1:].signbit()],
    SPECIAL,
    legacy=False,
    free=(),
)
case("heaviside", lambda x: x.heaviside(x.flip(0)), SPECIAL[1:])
case("shifts", lambda a: [a << 2, a >> 1, a >> 30], A, legacy=False)
case(
    "close",
    lambda x, y: [
        x.isclose(y),
        x.isclose(y, 0.1, equal_nan=True),
        x.allclose(y, atol=0.1),
        x[1:].allclose(y[1:], atol=0.1),
    ],
    SPECIAL,
    np.trunc(SPECIAL),
)
case("equal_all", lambda a: [a.equal_all(other) for other in (a, a.abs(), a[:2], a[0])], A)
case("close_to_infinity", lambda x: [x.isclose(x.flip(0)), x.isclose(-x)], SPECIAL)
case(
    "pow_function", lambda x, a: [paddle.pow(x, 3), paddle.pow(x, -0.5), paddle.pow(a, 2)], UNIT, A
)
