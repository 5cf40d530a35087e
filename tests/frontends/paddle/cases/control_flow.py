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
