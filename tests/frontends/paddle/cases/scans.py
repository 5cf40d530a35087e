import numpy as np
import paddle

from . import case, floats, ints

X = floats(3, 4, 5)

case("cumsum", lambda x: [x.cumsum(), x.cumsum(-2), (x > 0).astype("int64").cumsum(0)], X)
case("cumprod", lambda x: [x.cumprod(0), x.cumprod(1), x.cumprod(-1)], X)
case("cumprod_kernel", lambda x: paddle._C_ops.cumprod(x, 1, True, True), X, legacy=False)
case("logcumsumexp", lambda x: [(x * 50).logcumsumexp(1), x.logcumsumexp()], X)
case(
    "extremes",
    lambda x, a: [x.cummax(1), x.cummin(-1, "int32"), a.cummax(1)],
    X,
    ints(3, 9, high=3),
)
case(
    "extremes_nan",
    lambda x: [x.cummax(0), x.cummin(0)],
    np.float32([1, 0, np.nan, 3, np.nan, 2]),
    free=(),
)
