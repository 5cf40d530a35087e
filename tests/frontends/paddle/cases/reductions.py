import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from . import bools, case, floats, ints

X = floats(3, 4, 5)
AXES = [(None, False), (None, True), (-1, True), ([0, 2], False)]

for name in ["sum", "mean", "prod", "max", "min", "amax", "amin", "logsumexp"]:
    case(
        name,
        lambda x, n=name: [getattr(x, n)(axis, keepdim=keep) for axis, keep in AXES],
        X,
    )
for name, spread in (("var", paddle.var), ("std", paddle.std)):
    case(name, lambda x, f=spread: [f(x), f(x, [1], False, True), f(x, -1)], X)
case("var_kernel", lambda x: paddle._C_ops.var(x, [1], False, True, 1), X, legacy=False)
case("truth", lambda m: [m.any(), m.all(1), m.any(-1, keepdim=True), m.sum(0)], bools(3, 2))
case("sum_dtype", lambda a: [a.sum(1), a.sum(dtype="float32")], ints(3, 4, dtype="int32"))
case("norms", lambda x: [paddle.norm(x, p, 1) for p in (0, 1, 2, 3, np.inf, -np.inf)], X)
case(
    "whole_norms",
    lambda x: [paddle.norm(x), paddle.norm(x, "fro", [1, 2]), paddle.dist(x, x * x, 3)],
    X,
)
case(
    "normalize",
    lambda x: [F.normalize(x), F.cosine_similarity(x, x * x), nn.PairwiseDistance()(x[0], x[1])],
    X,
)
case("positions", lambda x: [x.argmax(), x.argmin(1, dtype="int32"), x.argmax(-1, keepdim=True)], X)
case("renorm", lambda x: [x.renorm(2, 1, 3.8), x.renorm(1, -1, 9.0), x[0, 0].renorm(2, 0, 0.5)], X)
