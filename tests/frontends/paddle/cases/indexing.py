import numpy as np
import paddle
from paddle import nn

from . import case, floats, ints, raw

X, INDEX = floats(4, 5, 6), ints(3, high=4)

case("slice", lambda x: [x[1:], x[-1], x[:, -2, 1:-1], x[..., None, 2], x[0, 1, 2], x[:, 3:100]], X)
case("strided", lambda x: [x[::2], x[:, ::-1], x[..., 4:1:-2], x[-1, 1::3], x[:, -2::-3]], X)
case("computed", lambda x: x[:, : paddle.shape(x)[0] - 1], X)
case("crop", lambda x: paddle.crop(x, [2, -1, 3], [1, 0, 2]), X)
case(
    "gather",
    lambda x, i: [paddle.gather(x, i), paddle.gather(x, i, 2), x.index_select(i, 1)],
    X,
    INDEX,
)
case("fancy", lambda x, i: [x[i], x[:, i], x[i, i], x[i, :, i]], X, INDEX, free=())
case("gather_nd", lambda x, i: paddle.gather_nd(x, i), X, ints(3, 2, high=4, dtype="int32"))
case(
    "along",
    lambda x, i: [x.take_along_axis(i, -1), x[:, 0].index_sample(i[:, 0])],
    X,
    ints(4, 5, 2, high=6),
    free=(),
)
case(
    "embedding",
    lambda i: [nn.Embedding(4, 3)(i), nn.Embedding(4, 3, padding_idx=2)(i)],
    np.int64([[0, 2], [3, 2]]),
)
case(
    "lookup_table",
    lambda w, i: raw("lookup_table", {"W": w, "Ids": i}, padding_idx=1),
    floats(4, 3),
    np.int64([[0], [1], [3]]),
    pir=False,
)
case(
    "diagonal",
    lambda x: [x.diagonal(), x.diagonal(2, 2, 1), x.diagonal(-1, 0, -1), x.trace(1, 1, 2)],
    X,
)
case(
    "diag",
    lambda x: [paddle.diag(x[0], 1), paddle.diag(x[0, 0], -2, 3), paddle.diag(x[0, 0], 1)],
    X,
)
case("nonzero", lambda x: paddle.nonzero(x > 1), X, refused=True)
case("masked_select", lambda x: paddle.masked_select(x, x > 1), X, refused=True)
