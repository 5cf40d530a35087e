import paddle
from paddle import fft, signal

from . import case, floats

X, WAVE = floats(2, 6, 8), floats(2, 64)
NORMS = ("backward", "ortho", "forward")


def parts(results):
    return [paddle.as_real(y) if paddle.is_complex(y) else y for y in results]


case("frame", lambda x: [signal.frame(x, 5, 3), signal.frame(x, 2, 1, axis=0)], X, free=(0, 2))
case("frame_of_a_line", lambda x: [signal.frame(x, 5, 7, axis) for axis in (0, -1)], WAVE[0])
case(
    "overlap_add",
    lambda x: [signal.overlap_add(x, hop, axis) for hop in (1, 2, 4, 6) for axis in (0, -1)],
    X,
    free=(0, 1, 2),
)
case("overlap_add_to_a_line", lambda x: [signal.overlap_add(x, 4, axis) for axis in (0, -1)], X[0])
for name in ("fft", "ifft", "rfft", "ihfft", "fft2", "ifftn", "rfft2", "ihfftn"):
    case(f"real_{name}", lambda x, f=name: parts(getattr(fft, f)(x, norm=n) for n in NORMS), X)
for name in ("fft", "ifft", "irfft", "hfft", "fftn", "ifft2", "irfft2", "hfft2"):
    case(
        f"complex_{name}",
        lambda x, f=name: parts(getattr(fft, f)(paddle.as_complex(x), norm=n) for n in NORMS),
        floats(2, 6, 5, 2),
    )
case(
    "other_lengths",
    lambda x: parts(
        f(x, n, axis=1) for f in (fft.rfft, fft.fft, fft.irfft, fft.hfft) for n in (4, 5, 15)
    ),
    X,
    legacy=False,
)
case("axes_out_of_order", lambda x: parts([fft.rfftn(x, axes=[2, 1]), fft.fftn(x, axes=[2, 0])]), X)
case(
    "stft",
    lambda x: parts(
        [signal.stft(x, 16, 3, 12), signal.stft(x, 8, normalized=True, onesided=False)]
    ),
    WAVE,
)
case("istft", lambda x: signal.istft(paddle.as_complex(x), 16), floats(2, 9, 7, 2))
