import numpy as np
import paddle

from . import case, floats

X, ROWS = floats(4, 5, 3), np.int64([2, 0, 2])


def written(x, index, value):
    return paddle.static.setitem(x * 1.5, index, value)


at = np.s_
case(
    "constants",
    lambda x: [written(x, i, 7.0) for i in (at[1:3], at[-1], at[:, ::2, 0], at[..., None, 1])],
    X,
)
case("tensors", lambda x: [written(x, at[:, 1], x[:, 0]), written(x, at[:, 3:0:-2], x[0, :2])], X)
case("array", lambda x: written(x, at[0], np.float32([1, 2, 3])), X)
case("mask", lambda x: written(x, x > 0, 0.5), X, legacy=False)
case(
    "indices",
    lambda x, i: [written(x, i[:2], x[0]), paddle.index_put(x, (i, i), x[0, 0], True)],
    X,
    ROWS,
    free=(),
)
case(
    "scatter",
    lambda x, i: [paddle.scatter(x, i[:2], x[:2] * 2), paddle.scatter(x, i, x[:3], False)],
    X,
    ROWS,
    free=(),
)
case(
    "sums",
    lambda x, i: [paddle.scatter_nd_add(x, i[:, None], x[:3]), paddle.index_add(x, i, 2, x * 2)],
    X,
    ROWS,
    free=(),
)
for how in ("assign", "add", "mul"):
    case(
        f"put_{how}",
        lambda x, how=how: x.put_along_axis(x.argsort(1)[:, :2], x[:, :2] + 1, 1, how),
        X,
        free=(),
    )
