import numpy as np
import paddle

from . import case, floats

X = floats(2, 3)
cond, while_loop = paddle.static.nn.cond, paddle.static.nn.while_loop


def branches(x):
    return cond(x.sum() > 0, lambda: (x + 1, x.exp()), lambda: (x * 2, x))


def nested(x):
    return cond(x.max() > 0, lambda: cond(x.min() > 0, lambda: x + 1, lambda: x - 1), lambda: -x)


def counted(x):
    def body(i, total):
        return i + 1, total * 0.5 + x * i.astype("float32")

    return while_loop(lambda i, _: i < 4, body, [paddle.zeros([1], "int64"), x * 2])[1]


for sign in (1, -1):
    case(f"branches_{sign}", branches, X * sign)
    case(f"nested_{sign}", nested, np.abs(X) * sign)
case("on_shape", lambda x: cond(paddle.shape(x)[0] > 1, lambda: x[:1], lambda: x.tile([2, 1])), X)
case("counted", counted, X)
case(
    "unbounded",
    lambda x: while_loop(lambda y: y.abs().sum() < 99, lambda y: [y * 2], [x + 1]),
    X,
    refused=True,
)


def overwritten(x):
    total, i, end = x * 2, paddle.zeros([1], "int64"), paddle.full([1], 3, "int64")
    going = i < end
    with paddle.static.nn.control_flow.While(going).block():
        paddle.assign(total * 0.5 + x, total)
        paddle.increment(i)
        paddle.assign(i < end, going)
    return total + 1, i + 1


def overwritten_operand(x):
    count = x.sum().reshape([1])
    before = count * 2
    after = paddle.increment(count, 3)
    return before, after * 2, count * 4


case("overwritten", overwritten, X)
case("overwritten_operand", overwritten_operand, X)


def doubling(x):
    i = paddle.zeros([1], "int64")
    while paddle.logical_and(i < 500, x.abs().sum() < 99):
        x, i = x * 2, i + 1
    return x, i


def breaking(x):
    i = paddle.zeros([1], "int64")
    while i < 500:
        x = x * 2
        if x.abs().sum() > 99:
            break
        i = i + 1
    return x, i


for function in (doubling, breaking):
    case(function.__name__, lambda x, f=function: paddle.jit.dy2static.Call(f)(x + 1), X)
