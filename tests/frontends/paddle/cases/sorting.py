import numpy as np
import paddle

from . import case, floats, ints

X, TIED = floats(3, 4, 5), ints(3, 6, high=3)
EDGES, VALUES = np.float32([-1, 0, 0, 2]), np.float32([[0, -3, 2, -np.inf], [1, np.nan, np.inf, 3]])

case("topk", lambda x: [paddle.topk(x, 2), paddle.topk(x, 3, axis=1, largest=False)], X)
case("sort", lambda x: [x.argsort(0), x.sort(-1, descending=True), x.kthvalue(2, 1)], X)
case(
    "ties",
    lambda a: [a.argsort(stable=True), a.argsort(descending=True, stable=True)],
    TIED,
    legacy=False,
)
case("median", lambda x: [x.median(), x.median(1), x.median(-1, keepdim=True)], X, free=())
case(
    "median_forms",
    lambda x, a: [
        x.median(1, mode="min")[0],
        x.median(keepdim=True),
        (x + 1.5).log().median(2),
        a.median(1),
    ],
    X,
    TIED,
    legacy=False,
)
case(
    "buckets",
    lambda e, v: [paddle.bucketize(v, e), paddle.bucketize(v, e, True, True)],
    EDGES,
    VALUES,
    free=(),
)
case("search_rows", lambda x: paddle.searchsorted(x.sort(), x[..., :3] * 2), X)
