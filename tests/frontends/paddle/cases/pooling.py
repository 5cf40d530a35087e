import paddle.nn.functional as F

from . import case, floats

X, FREE = floats(2, 3, 6, 7) - 1, (0, 2, 3)
OPTIONS = {
    "plain": {"kernel_size": 2},
    "padded": {"kernel_size": 3, "stride": 2, "padding": 1},
    "ceil": {"kernel_size": 3, "stride": 2, "padding": [1, 0], "ceil_mode": True},
    "uneven": {"kernel_size": 3, "stride": 1, "padding": [0, 1, 2, 1]},
    "same": {"kernel_size": 3, "stride": 2, "padding": "SAME"},
    "last": {"kernel_size": 2, "data_format": "NHWC"},
}

for name, options in OPTIONS.items():
    case(name, lambda x, o=options: [F.max_pool2d(x, **o), F.avg_pool2d(x, **o)], X, free=FREE)
    case(f"{name}_inclusive", lambda x, o=options: F.avg_pool2d(x, exclusive=False, **o), X)
case("window_past_the_end", lambda x: F.max_pool2d(x, 1, 2, ceil_mode=True).clip(-9), X, free=FREE)
case("divisor", lambda x: F.avg_pool2d(x, 2, divisor_override=3), X)
case(
    "one_axis",
    lambda x: [F.max_pool1d(x, 2), F.avg_pool1d(x, 3, 1, 1), F.adaptive_avg_pool1d(x, 4)],
    X[..., 0],
)
case(
    "three_axes",
    lambda x: [F.max_pool3d(x, 2), F.avg_pool3d(x, 2, 1, 1), F.adaptive_avg_pool3d(x, 2)],
    X[None],
)
for size in (1, (3, 7), (4, 3), (8, 9)):
    case(
        f"adaptive_{size}",
        lambda x, s=size: [
            F.adaptive_avg_pool2d(x, s),
            F.adaptive_max_pool2d(x, s),
            F.adaptive_max_pool2d(x, s, True),
        ],
        X,
        free=FREE,
    )
case("indices", lambda x: F.max_pool2d(x, 3, 2, 1, return_mask=True), X, free=FREE)
case("unpool", lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_mask=True), 2), X[..., :6])
case(
    "unpool_sized",
    lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_mask=True), 2, output_size=[6, 7]),
    X,
)
case("lp", lambda x: [F.lp_pool2d(x, 2, 2), F.lp_pool2d(x.abs(), 3, 3, 2, 1)], X, legacy=False)
case(
    "fractional",
    lambda x: [
        F.fractional_max_pool2d(x, size, kernel, u)
        for size in (3, (4, 5), (7, 10))
        for kernel in (None, 2, (3, 2))
        for u in (0.1, 0.5, 0.9)
    ],
    floats(2, 2, 12, 17),
    legacy=False,
)
case(
    "fractional_volume",
    lambda x: F.fractional_max_pool3d(x, (2, 3, 4), random_u=0.3),
    floats(1, 2, 5, 6, 7),
    legacy=False,
)
case(
    "ceil_both_ways",
    lambda x: [
        F.avg_pool2d(x, k, s, p, ceil_mode=True, exclusive=False)
        for k, s, p in ((3, 2, 1), (4, 3, 1), (3, 3, [1, 0, 0, 1]))
    ],
    X,
)
SMALL = floats(2, 3, 2, 6)
for name, options in {
    "plain": {"kernel_size": [3, 2]},
    "both_axes": {"kernel_size": 7},
    "padded": {"kernel_size": [5, 3], "stride": 2, "padding": 1},
    "ceil": {"kernel_size": [4, 3], "stride": 2, "ceil_mode": True},
}.items():
    case(
        f"larger_than_input_{name}",
        lambda x, o=options: [
            F.max_pool2d(x, **o),
            F.avg_pool2d(x, **o),
            F.avg_pool2d(x, exclusive=False, **o),
        ],
        SMALL,
        free=FREE,
    )
case("larger_than_input_indices", lambda x: F.max_pool2d(x, [3, 2], return_mask=True), SMALL)
case("larger_than_input_lp", lambda x: F.lp_pool2d(x, 2, [3, 2]), SMALL, free=FREE, legacy=False)
