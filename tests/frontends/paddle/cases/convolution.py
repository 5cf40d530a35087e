import paddle.nn.functional as F
from paddle import nn

from . import case, floats

X = floats(2, 4, 7, 8)
OPTIONS = {
    "plain": {},
    "strided": {"stride": [2, 3], "padding": [1, 0]},
    "uneven": {"padding": [1, 2, 0, 1], "dilation": 2, "groups": 2},
    "same": {"padding": "SAME", "stride": 2},
    "same_dilated": {"padding": "SAME", "dilation": 2},
    "valid": {"padding": "VALID", "bias_attr": False},
    "depthwise": {"groups": 4, "padding": 1},
}

for name, options in OPTIONS.items():
    case(f"conv_{name}", lambda x, o=options: nn.Conv2D(4, 4, [3, 2], **o)(x), X, free=(0, 2, 3))
    case(f"transpose_{name}", lambda x, o=options: nn.Conv2DTranspose(4, 4, [3, 2], **o)(x), X)
case("reflect", lambda x: nn.Conv2D(4, 2, 3, padding=1, padding_mode="reflect")(x), X)
case(
    "last",
    lambda x: [c(8, 2, 3, data_format="NHWC")(x) for c in (nn.Conv2D, nn.Conv2DTranspose)],
    X,
)
case(
    "one_axis", lambda x: [c(4, 2, 3, 2, 1)(x) for c in (nn.Conv1D, nn.Conv1DTranspose)], X[..., 0]
)
case(
    "three_axes", lambda x: [c(2, 2, 3, 2, 1)(x) for c in (nn.Conv3D, nn.Conv3DTranspose)], X[None]
)
case(
    "output_padding",
    lambda x: nn.Conv2DTranspose(4, 2, 3, 2, 1, output_padding=1)(x),
    X,
    free=(0, 2),
)
case("output_size", lambda x: nn.Conv2DTranspose(4, 2, 3, 3)(x, output_size=[22, 26]), X)
case(
    "unfold",
    lambda x: [F.unfold(x, 2), F.unfold(x, [3, 2], [2, 1], [1, 0, 2, 1], [1, 2])],
    X,
    free=(0, 2),
)
case("fold", lambda x: F.fold(F.unfold(x, 3, 2, 1), [7, 8], 3, 2, 1), X, free=())
