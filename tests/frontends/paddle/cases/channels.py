import paddle.nn.functional as F

from . import case, floats, raw

X = floats(4, 8, 4, 8)

for layout in ("NCHW", "NHWC"):
    for function in (F.pixel_shuffle, F.pixel_unshuffle, F.channel_shuffle):
        case(
            f"{function.__name__}_{layout}",
            lambda x, f=function, d=layout: f(x, 2, d),
            X,
            free=(0,)
            if function is F.pixel_unshuffle
            else (0, 2),  # Paddle takes no free height there
        )
    case(f"temporal_{layout}", lambda x, d=layout: F.temporal_shift(x, 2, 0.25, data_format=d), X)
case("shuffle_channel", lambda x: raw("shuffle_channel", {"X": x}, group=4), X, pir=False)
