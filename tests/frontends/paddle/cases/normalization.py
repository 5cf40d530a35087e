from paddle import nn

from . import case, floats, raw

X = floats(3, 4, 5, 6) * 2 + 1
FAINT = floats(3, 4, 5, 6) / 30  # so that epsilon, which Paddle caps at 0.001, shows
BARE = {"weight_attr": False, "bias_attr": False}


def inferring(layer, x):
    layer.eval()
    return layer(x)


case(
    "batch",
    lambda x: [
        inferring(nn.BatchNorm2D(4, epsilon=1e-3), x),
        inferring(nn.BatchNorm(4, "relu", True), x),
    ],
    X,
)
case("batch_last", lambda x: inferring(nn.BatchNorm2D(6, data_format="NHWC"), x), X)
case("batch_bare", lambda x: inferring(nn.BatchNorm2D(4, **BARE), x), X)
case(
    "batch_ranks",
    lambda x: [inferring(nn.BatchNorm1D(4), x[:, :, 0, 0]), inferring(nn.BatchNorm3D(3), x[None])],
    X,
    free=(),
)
# Paddle 2 cannot run what it saves of this one.
case(
    "batch_statistics",
    lambda x: inferring(nn.BatchNorm2D(4, use_global_stats=False), x),
    X,
    legacy=False,
)
case(
    "instance", lambda x: [nn.InstanceNorm2D(4)(x), nn.InstanceNorm1D(4, 0.1, **BARE)(x[..., 0])], X
)
case(
    "group",
    lambda x: [
        nn.GroupNorm(2, 4)(x),
        nn.GroupNorm(3, 6, data_format="NHWC")(x),
        nn.GroupNorm(4, 4, **BARE)(x),
    ],
    X,
)
case(
    "layer",
    lambda x: [nn.LayerNorm(6)(x), nn.LayerNorm([5, 6], 1e-3)(x), nn.LayerNorm(6, **BARE)(x)],
    FAINT,
)
case("local_response", lambda x: nn.LocalResponseNorm(3, 0.1)(x), X)
case("spectral", lambda x: nn.SpectralNorm(x.shape, 1, 2)(x), X, free=())
case(
    "affine_default",
    lambda x, s: raw("affine_channel", {"X": x, "Scale": s, "Bias": -s}),
    X,
    floats(6),
    pir=False,
    free=(),
)
case("norm", lambda x: raw("norm", {"X": x}, ("Out", "Norm"), axis=1, epsilon=0.1), X, pir=False)
case("lrn", lambda x: raw("lrn", {"X": x}, ("Out", "MidOut"), n=3, alpha=0.1), X, pir=False)
case(
    "affine",
    lambda x, s: raw("affine_channel", {"X": x, "Scale": s, "Bias": -s}, data_layout="NCHW"),
    X,
    floats(4),
    pir=False,
    free=(),
)
