import paddle
import paddle.nn.functional as F
from paddle import nn

from . import case, floats, raw

X, IMAGE = floats(2, 1, 3, 4), floats(2, 3, 4, 5)

case("reshape", lambda x: [x.reshape([0, -1]), x.reshape([paddle.shape(x)[0], 6, 2])], X)
case("transpose", lambda x: [x.transpose([3, 0, 2, 1]), paddle.moveaxis(x, 0, -1)], X)
case("flatten", lambda x: [x.flatten(), x.flatten(1), x.flatten(0, -2), x.sum().flatten()], X)
case("flatten2", lambda x: raw("flatten2", {"X": x}, ("Out", "XShape"), axis=3), X, pir=False)
case("squeeze", lambda x: [x.squeeze(), x.squeeze([1, 2]), x.squeeze(-3)], X, free=())
case("squeeze_free", lambda x: x.squeeze(1), X, free=(0, 1))
case("unsqueeze", lambda x: [x.unsqueeze([0, -1]), x.unsqueeze([3, 1]), x.unsqueeze([-1, -1])], X)
case(
    "join", lambda x: [paddle.concat([x, -x], -2), paddle.stack([x, -x], -1), paddle.stack([x])], X
)
case(
    "split",
    lambda x: [
        x.split(2, -1),
        x.split([1, -1], 2),
        x.chunk(2, 0),
        x.unbind(2),
        paddle.unstack(x, -1),
    ],
    X,
)
case("expand", lambda x: [x.expand([2, -1, 5, -1, -1]), x.expand_as(paddle.concat([x, x], 1))], X)
case(
    "broadcast",
    lambda x: paddle.broadcast_tensors([x, x.sum(2, keepdim=True).tile([1, 5, 1, 1])]),
    X,
    free=(),
)
case("meshgrid", lambda x: paddle.meshgrid(x, x[:2], -x), floats(3))
case("tile", lambda x: [x.tile([2]), x.tile([2, 1, 3, 1, 1]), x.repeat_interleave(2, 2)], X)
case("old_expand", lambda x: raw("expand", {"X": x}, expand_times=[1, 2, 1, 3]), X, pir=False)
case("flip_roll", lambda x: [x.flip([0, -1]), x.roll(5), x.roll([1, -5], [0, 3])], X)
case("pad", lambda x: F.pad(x, [1, 0, 0, 2, 0, 0, 3, 1], value=2.5), X)
for mode in ("constant", "reflect", "replicate", "circular"):
    case(
        f"pad_{mode}",
        lambda x, m=mode: [nn.Pad2D([1, 2, 2, 0], m, 1.5, d)(x) for d in ("NCHW", "NHWC")],
        IMAGE,
    )
case(
    "pad_1d_3d",
    lambda x: [nn.Pad1D([1, 2], "reflect")(x[0]), nn.Pad3D([1, 2, 0, 1, 2, 0])(x[None])],
    IMAGE,
)
case("triangles", lambda x: [x.tril(), x.triu(1), x.tril(-1)], X)
case("after_expand", lambda x: x.expand([2, -1, 5, -1, -1]).roll(1, 3), X)
case("repeat_each", lambda x: x.repeat_interleave(paddle.to_tensor([2, 0, 1]), 2), X)
