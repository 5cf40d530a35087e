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
BACKWARD = [slice(a, b, -2) for a in (None, 9, 3, -2) for b in (None, 1, -1, -5, -6, -9)]
case("backward", lambda x: [written(x, at[:, s], 7.0) for s in BACKWARD], X)
case("reversed", lambda x: written(x, at[::-1, ::-1], x), X)
case(
    "nothing",
    lambda x: [written(x, at[:, s], 7.0) for s in (at[3:1], at[9:], at[-9::-1])],
    X,
    legacy=False,
)
case(
    "new_axes",
    lambda x: [
        written(x, at[1, None, 2], x[0, 0]),
        written(x, at[None, -2:, None, 1], x[:2, :1]),
    ],
    X,
)
case(
    "computed_index",
    lambda x, i: [written(x, i[0], x[1]), written(x, at[1:3, i[0] - 4], 7.0)],
    X,
    ROWS,
)
case(
    "mask_rows",
    lambda x: paddle.index_put(x, (x[:, 0, 0] >= x[:, 0, 0].topk(2)[0][1],), x[:2] * 2),
    X,
)
case(
    "mask_and_index",
    lambda x, i: paddle.index_put(x, (i[:2], paddle.arange(5) > 2), x[0, :2]),
    X,
    ROWS,
    free=(),
)
case("spare_updates", lambda x, i: paddle.scatter(x, i[:2], x * 2), X, ROWS, legacy=False)
case(
    "put_reduced",
    lambda x, i: [
        x.put_along_axis(i[None, None], x + 1, 2, how, own)
        for how in ("add", "mul", "mean", "amax", "amin")
        for own in (True, False)
    ],
    X,
    ROWS,
    free=(),
)
POOLS = ("sum", "mean", "max", "min")
case(
    "segments",
    lambda x: [
        getattr(paddle.geometric, f"segment_{pool}")(x, paddle.to_tensor([0, 0, 2, 2]))
        for pool in POOLS
    ],
    X,
)
case(
    "messages",
    lambda x, i: [
        paddle.geometric.send_u_recv(x, i.cumsum() - 1, i, pool, size)
        for pool in POOLS
        for size in (None, 6)
    ],
    X,
    ROWS,
)
case(
    "diagonal",
    lambda x: [
        x.diagonal_scatter(x.diagonal() * 2),
        x.diagonal_scatter(-x.diagonal(1, 2, 1), 1, 2, 1),
    ],
    X,
    free=(),
)
