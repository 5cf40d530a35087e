"""Steps that spell out what the fusions look for, or miss it by one detail."""

import math

import numpy as np

from tests.random_graphs import operators
from tests.random_graphs.draft import BOOL, F32, F64, I32, I64, need
from tests.random_graphs.operators import any_of, cast, clip, reduce, reshape

MISS = 0.06  # the chance that any one detail is off


def _number(g, x, value):
    """A constant of a pattern: usually right, but at times off, uneven or of a larger shape."""
    shape = g.broadcastable(x.shape) if g.chance(0.15) else ()
    data = np.full(shape, value, F64)
    if g.chance(MISS):
        data = data * g.one_of(1.001, 1.1, -1, 2)
    elif g.chance(MISS) and data.size:
        data.flat[data.size // 2] += 1
    return g.const(data, x.dtype)


def _same(g, x):
    return g.weight(x.shape, x.dtype) if g.chance(MISS) else x


def _either(g, op_type, a, b):
    return g.op(op_type, *g.random.sample([a, b], 2))


def _times(g, x, factor):
    if g.chance(0.3):
        return g.op("Div", x, _number(g, x, 1 / factor))
    return _either(g, "Mul", x, _number(g, x, factor))


def _plus(g, x, term):
    return _either(g, "Add", x, _number(g, x, term))


def _gated(g, x, gate, factor):
    """x * gate * factor, grouped in any way."""
    x, order = _same(g, x), g.between(0, 2)
    if order == 0:
        return _times(g, _either(g, "Mul", x, gate), factor)
    if order == 1:
        return _either(g, "Mul", _times(g, x, factor), gate)
    return _either(g, "Mul", x, _times(g, gate, factor))


def gelu(g):
    x, form = g.pick("f"), g.between(0, 3)
    if form == 0:
        gate = _plus(g, g.op("Erf", _times(g, x, math.sqrt(0.5))), 1)
    elif form == 1:
        gate = g.op("Sub", _number(g, x, 1), g.op("Erf", _times(g, x, -math.sqrt(0.5))))
    else:
        if form == 2:
            cube = g.op("Pow", x, _number(g, x, 3))
        else:
            cube = _either(g, "Mul", g.op("Mul", x, x), _same(g, x))
        inner = _either(g, "Add", x, _times(g, cube, 0.044715))
        gate = _plus(g, g.op("Tanh", _times(g, inner, math.sqrt(2 / math.pi))), 1)
    _gated(g, x, gate, 0.5)


def swish(g):
    x = g.pick("f")
    argument = _times(g, x, g.one_of(1, 1.702)) if g.chance(0.3) else x
    _either(g, "Mul", _same(g, x), g.op("Sigmoid", argument))


def hard_swish(g):
    x = g.pick("f" if g.chance(0.75) else "i")
    gate = clip(g, _plus(g, x, 3), 0, g.one_of(6, 6, 6, 6, 5, None))
    if x.dtype.kind == "i":  # the same nodes, but the division truncates
        g.op("Div", _either(g, "Mul", x, gate), g.const(6, x.dtype))
    else:
        _gated(g, x, gate, 1 / 6)


def layer_norm(g):
    x = g.pick("f", range(1, 5))
    first = g.between(0, x.rank - 1)

    def mean(value):
        axes = [g.spelled(axis, x.rank) for axis in range(first, x.rank)]
        axes = g.axes(x.rank) if g.chance(MISS) else axes
        return reduce(g, "ReduceMean", value, axes, keepdims=int(not g.chance(MISS)))

    def parameter():
        return g.weight(x.shape[first:], x.dtype) if g.chance(0.6) else g.partner(x)

    average = mean(x)
    centred = g.op("Sub", _same(g, x), average)
    square = g.op("Mul", centred, centred) if g.chance() else g.op("Pow", centred, _number(g, x, 2))
    variance = _plus(g, mean(square), g.one_of(1e-5, 1e-2, 0.5))
    form = g.between(0, 4)
    if form == 0:
        inverse = g.op("Pow", variance, _number(g, x, -0.5))
    else:
        root = (
            g.op("Sqrt", variance) if g.chance(0.7) else g.op("Pow", variance, _number(g, x, 0.5))
        )
        if form < 3:
            inverse = g.op("Reciprocal", root) if form == 1 else g.op("Div", _number(g, x, 1), root)
    if form >= 3:
        y = g.op("Div", g.op("Sub", x, average) if g.chance(0.3) else centred, root)
    elif g.chance():
        y = _either(g, "Mul", centred, inverse)
    else:
        k = _either(g, "Mul", inverse, parameter())
        offset = g.op("Sub", parameter(), _either(g, "Mul", average, k))
        y = _either(g, "Add", _either(g, "Mul", x, k), offset)
    for op_type in g.one_of((), ("Mul",), ("Add",), ("Mul", "Add"), ("Add", "Mul"), ("Mul", "Mul")):
        y = _either(g, op_type, y, parameter())


def norm_then_arithmetic(g):
    """Norms that lower to the fused node take a later scale or bias too, where that is right."""
    x = g.pick("f", range(2, 5), filled=True)
    if g.opset >= 17 and g.chance():
        axis = g.axis(x)
        y = g.op("LayerNormalization", x, g.const(np.ones(x.shape[axis:]), x.dtype), axis=axis)
    else:
        ones, zeros = (g.const(np.full(x.shape[1], n), x.dtype) for n in (1, 0))
        if g.opset >= 21 and g.chance():
            groups = g.one_of(*(n for n in (1, 2, 3) if x.shape[1] % n == 0))
            y = g.op("GroupNormalization", x, ones, zeros, num_groups=groups)
        else:
            need(operators.has_spread(x))
            y = g.op("InstanceNormalization", x, ones, zeros)
    _arithmetic_chain(g, y)


def layer_then_arithmetic(g):
    _arithmetic_chain(g, g.one_of(operators.convolution, operators.matmul, operators.gemm)(g))


def _arithmetic_chain(g, y):
    for _ in range(g.between(1, 4)):
        if g.chance(0.15):
            y = operators.batch_norm(g, y)
        elif g.chance(0.2):
            need(y.data.size)
            y = reshape(g, y, g.one_of(y.shape[::-1], [-1], (1, *y.shape), (*y.shape[:1], -1)))
        else:
            axis = g.one_of(1, y.rank - 1, g.between(0, y.rank))
            along = y.shape[axis : axis + 1] + (1,) * (y.rank - axis - 1)
            other = (
                g.partner(y) if g.chance(0.25) else g.weight(g.one_of(along, along, ()), y.dtype)
            )
            op_type = any_of(g, "Add Add Sub Mul" + " Div" * (y.dtype.kind == "f"))
            y = _either(g, op_type, y, other)


def no_op(g):
    x, form = g.pick(), g.between(0, 3)
    shape = g.broadcastable(x.shape)
    if form == 0:
        cast(g, cast(g, x, g.one_of(F32, F64, I32, I64, BOOL)), x.dtype)
    elif form == 1:
        g.op("Where", g.const(np.full(shape, g.chance()), BOOL), x, g.partner(x))
    elif x.dtype != BOOL:
        op_type = any_of(g, "Add Sub Mul Div")
        need(op_type != "Div" or x.data.all())
        _either(g, op_type, x, g.const(np.full(shape, op_type in ("Mul", "Div")), x.dtype))
    elif form == 2:
        g.op("Not", g.op("Not", x))
    else:
        _either(g, any_of(g, "And Or"), x, g.const(np.full(shape, g.chance()), BOOL))


def duplicate(g):
    """A node again, for the merging of duplicates; one of them has an attribute changed."""
    x, op_type = g.pick("f", range(2, 5)), any_of(g, "Softmax LogSoftmax")
    _either(g, "Add", *(g.op(op_type, x, axis=g.axis(x)) for _ in range(2)))


STEPS = [
    *[gelu, layer_norm, no_op] * 4,
    *[layer_then_arithmetic] * 8,
    *[swish, hard_swish, norm_then_arithmetic] * 2,
    duplicate,
]
