import paddle

from . import case, floats, raw

X, SCALES = floats(3, 4, 2), floats(4, low=1, high=2)
OPS = paddle._C_ops
TWO = ("Out", "OutScale")


def old_linear(x, scales, axis):
    for name in ("quantize_linear", "dequantize_linear"):
        x = raw(name, {"X": x, "Scale": scales, "ZeroPoint": scales * 0}, ("Y",), quant_axis=axis)
    return x


def stored_scales(x):
    block, ones = x.block, paddle.nn.initializer.Constant(1)
    scales = paddle.create_parameter([4], "float32", default_initializer=ones)
    y = block.create_var(dtype="float32")
    slots = {"inputs": {"X": x}, "outputs": {"Out": y, "OutScale": scales}}
    block.append_op(type="fake_channel_wise_quantize_abs_max", **slots, attrs={"quant_axis": 1})
    return y


def old(name, function, inputs=(X, SCALES)):
    case(name, function, *inputs, pir=False, free=())


old("linear", lambda x, s: [old_linear(x, s, 1), old_linear(x, s[:1], -1)])
for name in ("fake_quantize_dequantize_abs_max", "fake_quantize_abs_max"):
    old(name, lambda x, n=name: raw(n, {"X": x}, TWO, bit_length=4), [X])
old(
    "channels_measured",
    lambda x: raw("fake_channel_wise_quantize_dequantize_abs_max", {"X": x}, TWO, quant_axis=1),
    [X],
)
old("channels_stored", stored_scales, [X])
for name in ("dequantize_moving_average", "moving_average", "range"):
    old(
        name,
        lambda x, s, n=name: raw(
            f"fake_quantize_{n}_abs_max", {"X": x, "InScale": s[:1]}, TWO, is_test=True
        ),
    )
old(
    "dequantize",
    lambda x, s: raw("fake_dequantize_max_abs", {"X": x, "Scale": s[:1]}, max_range=127.0),
)
old(
    "dequantize_channels",
    lambda x, s: [
        raw(
            "fake_channel_wise_dequantize_max_abs",
            {"X": x, "Scales": scales},
            quant_bits=[8, 4][: len(scales)],
            quant_axis=1,
        )
        for scales in ([s], [s, s[:1]])
    ],
)
old("observer", lambda x: raw("moving_average_abs_max_scale", {"X": x}, TWO, is_test=True), [X])

case(
    "abs_max",
    lambda x: [OPS.fake_quantize_dequantize_abs_max(x, 4, kind) for kind in (0, 1)],
    X,
    legacy=False,
)
case(
    "channels",
    lambda x: OPS.fake_channel_wise_quantize_dequantize_abs_max(x, 8, 1, 1),
    X,
    legacy=False,
)
case(
    "moving_average",
    lambda x, s: OPS.fake_quantize_dequantize_moving_average_abs_max(
        x, s, s * 2, s * 3, 0.9, 8, True, 1
    )[0],
    X,
    SCALES[:1],
    legacy=False,
    free=(),
)
case(
    "linear_pir",
    # Paddle 3's executor runs dequantize_linear as quantize_linear, unlike its dynamic mode and
    # Paddle 2, so "linear" is the case for that one.
    lambda x, s: OPS.quantize_linear(
        x, s, s * 0, s[:1] * 2, s[:1] * 3, 1, 8, -128, 127, 0, True, False
    )[0],
    X,
    SCALES,
    legacy=False,
    free=(),
)
