import numpy as np
import paddle
import paddle.nn.functional as F

from . import case, floats, ints, raw

X = floats(2, 3)

case("full", lambda x: [x + paddle.full([3], 2.5), paddle.full([20, 30], 7, "int64")], X)
case("full_from_shape", lambda x: paddle.full([paddle.shape(x)[0], 4], -1.0), X)
case("full_like", lambda x: [paddle.full_like(x, 3), paddle.ones_like(x, "int32")], X)
case("assign_cast", lambda x: paddle.assign(x * 3).astype("int64"), X)
case("numel", lambda x: paddle.numel(x), X)
case(
    "literal",
    lambda x: [x + paddle.assign(np.float32([1, 2, 3])), paddle.assign(np.int64([[4], [5]]))],
    X,
)
case("empty", lambda x: paddle.shape(paddle.empty_like(x)).astype("int64"), X, legacy=False)
case("zeros_like", lambda x: raw("fill_zeros_like", {"X": x}), X, pir=False)
case(
    "batch_like",
    lambda x: raw(
        "fill_constant_batch_size_like", {"Input": x}, shape=[4, -1], value=2.0, output_dim_idx=1
    ),
    X,
    pir=False,
)
case(
    "arange",
    lambda x: [paddle.arange(paddle.shape(x)[0]), paddle.arange(2.0, -1, -0.5, "float32")],
    X,
)
case(
    "linspace",
    lambda x: [
        x + paddle.linspace(-1, 2, 3),
        paddle.linspace(0, 10, 4, "int32"),
        paddle.linspace(3, 5, 1),
    ],
    X,
)
case("eye", lambda x: [x + paddle.eye(2, 3), paddle.eye(2, dtype="int64")], X)
case("one_hot", lambda i: F.one_hot(i, 10), ints(2, 3))
case("sequence_mask", lambda n: F.sequence_mask(n, 12, "float32"), ints(4))
case("sequence_mask_longest", lambda n: F.sequence_mask(n), ints(4), refused=True)
case("empty_filled", lambda x: paddle.static.setitem(paddle.empty([2, 3]), np.s_[:], x), X)
case("is_empty", lambda x: [paddle.is_empty(x), paddle.is_empty(x[:, :0]), x.conj()], X)
case(
    "arange_truncated",
    lambda x: [-x, paddle.arange(0, 5, 1.5, "int64").roll(1), paddle.arange(0.5, 4.9, 1, "int64")],
    X,
)
case("range", lambda x: [-x, paddle.range(0, 4, 2), paddle.range(1, -1.2, -0.5)], X, legacy=False)
case("logspace", lambda x: x * paddle.logspace(-1, 2, 3, 2.0), X)
case(
    "triangle_places",
    lambda x: [-x, paddle.tril_indices(4, 3, 1), paddle.triu_indices(3, 4, -1, "int32")],
    X,
)
