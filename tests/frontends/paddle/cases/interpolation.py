import paddle
import paddle.nn.functional as F

from . import case, floats, raw

X = floats(2, 2, 5, 6)
TARGETS = [{"size": s} for s in ([10, 12], [3, 4], [7, 41], [1, 1], [5, 9], [1, 4])]
TARGETS += [{"scale_factor": s} for s in (2, [1.5, 0.7], 3.3, 0.3)]


def resized(x, **options):
    return [F.interpolate(x, **target, **options) for target in TARGETS]


case("nearest", resized, X, free=(0, 2, 3))
for mode in ("bilinear", "bicubic"):
    for corners in (False, True):
        case(
            f"{mode}_{corners}",
            lambda x, m=mode, c=corners: resized(x, mode=m, align_corners=c),
            X,
            free=(0, 2, 3),
        )
case("align_mode", lambda x: resized(x, mode="bilinear", align_mode=1), X)
case(
    "last",
    lambda x: [
        F.interpolate(x, [4, 7], mode=m, data_format="NHWC") for m in ("nearest", "bilinear")
    ],
    X,
)
case(
    "computed",
    lambda x: [
        F.interpolate(x, paddle.shape(x)[2:] * 2),
        F.interpolate(x, [paddle.shape(x)[3], 4], mode="bilinear"),
    ],
    X,
    free=(0, 3),
)
case("linear", lambda x: F.interpolate(x, [9], mode="linear", data_format="NCW"), X[0])
case(
    "volume",
    lambda x: [
        F.interpolate(x, [3, 7, 4], mode=m, data_format="NCDHW") for m in ("nearest", "trilinear")
    ],
    X[None],
)
for method in ("nearest", "bilinear"):
    for corners in (False, True):
        case(
            f"first_{method}_{corners}",
            lambda x, m=method, c=corners: raw(
                f"{m}_interp", {"X": x}, scale=1.7, interp_method=m, align_corners=c
            ),
            X,
            pir=False,
        )
for mode in ("bilinear", "bicubic"):
    case(f"antialias_{mode}", lambda x, m=mode: resized(x, mode=m, antialias=True), X, legacy=False)
