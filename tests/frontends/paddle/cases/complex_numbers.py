import paddle

from . import case, floats

A, B = floats(2, 4, 4, 2), floats(2, 4, 4, 2, seed=1)


def complex_case(name, function, **options):
    def on_real_tensors(a, b):
        results = function(paddle.as_complex(a), paddle.as_complex(b))
        return [paddle.as_real(y) if paddle.is_complex(y) else y for y in results]

    case(name, on_real_tensors, A, B, **options)


complex_case("parts", lambda a, b: [a.real(), a.imag(), b.abs(), b.angle(), b.conj()])
complex_case("arithmetic", lambda a, b: [a + b, a - b, a * b, a / b, paddle.scale(a, 2, 1)])
complex_case("with_real", lambda a, b: [a + b.real(), a * b.imag(), b.abs() / a], legacy=False)
complex_case("products", lambda a, b: [a @ b, paddle.matmul(a, b, True, True)])
complex_case("rotation", lambda a, b: [a * paddle.exp(1j * b.real()), a * (2 - 1j)], legacy=False)
complex_case("casts", lambda a, b: [a.cast("float32"), b.real().cast("complex64")], legacy=False)
complex_case("sums", lambda a, b: [a.sum(1), b.mean(-1)], legacy=False)
complex_case(
    "layout",
    lambda a, b: [
        a.transpose([0, 2, 1]),
        a.reshape([-1, 8]),
        a[:, 1:3, ::2],
        a.unsqueeze(1).squeeze(1),
        paddle.concat([a, b], 1),
        paddle.roll(a, 1, 2),
        paddle.flip(b, [1]),
        *paddle.unbind(b, 2),
    ],
    legacy=False,
)
complex_case("choice", lambda a, b: [paddle.where(a.real() > 0, a, b)], legacy=False)
case("broadcast", lambda x, y: paddle.as_real(paddle.complex(x, y)), floats(2, 3), floats(1, 3))
case("of_real_tensors", lambda x: [paddle.angle(x), paddle.conj(x) * 2], floats(2, 3))
case("zero", lambda x: [paddle.as_complex(x).abs(), paddle.as_complex(x).angle()], A * (A > 0) + 0)
