import paddle
import paddle.nn.functional as F
from paddle import nn

from . import case, floats

X = floats(2, 4, 3, 5) * 3
LAYERS = {
    "plain": lambda: [nn.ReLU(), nn.Sigmoid(), nn.Softsign(), nn.ReLU6(), nn.Tanhshrink()],
    "exponential": lambda: [nn.ELU(0.3), nn.CELU(0.7), nn.SELU(), nn.SELU(1.2, 0.5)],
    "leaky": lambda: [nn.LeakyReLU(0.2), nn.PReLU(), nn.PReLU(4)],
    "prelu_last": lambda: [nn.PReLU(5, data_format="NHWC")],
    "hard": lambda: [nn.Hardtanh(-0.5, 2), nn.Hardsigmoid(), nn.Hardswish(), nn.Hardshrink(1.0)],
    "smooth": lambda: [nn.Swish(), nn.Silu(), nn.GELU(), nn.GELU(True), nn.Mish(), nn.LogSigmoid()],
    "soft": lambda: [nn.Softplus(), nn.Softplus(2, 3), nn.Softshrink(0.4), nn.ThresholdedReLU(0.5)],
    "maxout": lambda: [nn.Maxout(2), nn.Maxout(5, axis=-1)],
    "softmax": lambda: [nn.Softmax(), nn.Softmax(1), nn.LogSoftmax(2), nn.GLU(1)],
    "dropout": lambda: [nn.Dropout(0.3), nn.Dropout(0.3, mode="downscale_in_infer")],
}


def applied(layers, x):
    for layer in layers:
        layer.eval()
    return [layer(x) for layer in layers]


for name, layers in LAYERS.items():
    case(name, lambda x, layers=layers: applied(layers(), x), X)
case("functions", lambda x: [paddle.stanh(x), paddle.logit(x, 0.1), F.hardsigmoid(x, 0.3, 0.4)], X)
case("threshold_value", lambda x: F.thresholded_relu(x, 0.5, -2.0), X, legacy=False)
case("swiglu", lambda x: paddle._C_ops.swiglu(x, None), floats(2, 6), legacy=False)
# Paddle 2 cannot run the rrelu that it saves.
case("rrelu", lambda x: F.rrelu(x, 0.1, 0.3, training=False), X, legacy=False)
