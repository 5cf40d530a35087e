import paddle
from paddle import nn

from . import case, floats, raw

X, M, V = floats(2, 3, 4), floats(3, 4), floats(4)

case(
    "matmul",
    lambda x, m: [paddle.matmul(x, m, False, True), paddle.matmul(x, m, True)],
    X,
    M,
    free=(),
)
case(
    "vectors",
    lambda m, v: [m @ v, v @ v, paddle.mv(m, v), paddle.dot(v, v), paddle.dot(m, m)],
    M,
    V,
    free=(),
)
case("bmm", lambda x: paddle.bmm(x, x.transpose([0, 2, 1])), X)
case(
    "old_matmul",
    lambda x: raw("matmul", {"X": x, "Y": x}, transpose_Y=True, alpha=0.5),
    X,
    pir=False,
)
case(
    "mul", lambda x, m: raw("mul", {"X": x, "Y": m.t()}, x_num_col_dims=2), X, M, pir=False, free=()
)
case("linear", lambda x: nn.Linear(4, 5)(x), X)
case(
    "linear_kernel",
    lambda x, m: paddle._C_ops.linear_v2(x, m.t(), m[:, 0], False),
    X,
    M,
    legacy=False,
    free=(),
)
case("addmm", lambda m: paddle.addmm(m[:, :3], m, m.t(), 0.5, 2.0), M, free=())
case("einsum", lambda x: [paddle.einsum("bij,bkj->bik", x, x), paddle.einsum("...j->...", x)], X)
case("bilinear", lambda m: nn.Bilinear(4, 4, 2)(m, m * m), M)
case("cross", lambda x: [paddle.cross(x, x * x), paddle.cross(x * x, x, 1)], X)
case("attention", lambda x: nn.MultiHeadAttention(4, 2)(x, x, x), X)
case("transformer", lambda x: nn.Transformer(4, 2, 1, 1, 8, 0.0)(x, x * x), X, free=(0, 1))
case("chain", lambda m, v: paddle.linalg.multi_dot([v, m.t(), m, m.t()]), M, V, free=())
case(
    "powers",
    lambda x: [paddle.linalg.matrix_power(x[..., :3], n) for n in (0, 1, 2, 5)],
    X,
    free=(),
)
case("kron", lambda x, m: [paddle.kron(x, m), paddle.kron(m[0], x)], X, M)
