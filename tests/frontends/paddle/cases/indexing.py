import numpy as np
import paddle
from paddle import nn

from . import LEGACY, case, floats, ints, raw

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
BACKWARD = [
    slice(a, b, c)
    for a in (None, 9, 3, -2, -9)
    for b in (None, 1, -1, -4, -5, -6, -9)
    for c in (-1, -2)
]
# Paddle 2 refuses a slice that ends before it starts.
ORDERED = [s for s in BACKWARD if s.start != -9 or s.stop in (None, -1)]
case(
    "backward",
    lambda x: [x[:, s] for s in (ORDERED if LEGACY else BACKWARD)],
    X[:2, :, 0],
    free=(0, 1),
)
case(
    "computed_step",
    lambda x: paddle.strided_slice(
        x, [1, 2], [3, 0], [0, 6], [paddle.shape(x)[0] - n for n in (6, 2)]
    ),
    X,
)
case(
    "computed_index",
    lambda x, i: [x[i[0]], x[i[1] % 2 - 3, 1:3], x[i[2], :, i[0]], x[:, i[0] * 0 - 2]],
    X,
    INDEX,
)
case(
    "diag_embed",
    lambda x: [paddle.diag_embed(x), paddle.diag_embed(x, 1, 2, 0), paddle.diag_embed(x, -2, 1)],
    X,
)
case("computed_window", lambda x, i: x[:, i[0] : i[0] + 2], X, INDEX, refused=True)
