import numpy as np
import paddle
from paddle import nn
from paddle.tensor import array_length, array_read, array_write
from paddle.tensor.manipulation import tensor_array_to_tensor

from . import case, floats

X = floats(3, 5, 4)


def rewritten(x):
    first, second = (paddle.full([1], i, "int64") for i in (0, 1))
    array = array_write(x, first)
    array_write(x * 2, second, array)
    before = array_read(array, first)
    array_write(before + 1, first, array)
    return before, tensor_array_to_tensor(array, axis=1)[0], array_length(array)


def appended(x):
    steps = []
    for i in range(paddle.shape(x)[1]):
        steps.append(x[:, i] * 2)
    return paddle.stack(steps)


def indexed(x):
    array = array_write(x, paddle.full([1], 0, "int64"))
    array_write(x * 2, paddle.full([1], 1, "int64"), array)
    return array[0], array[1], array[-1]


case("indexed", indexed, X, pir=False)
case("rewritten", rewritten, X)
case("appended", lambda x: paddle.jit.dy2static.Call(appended)(x), X, free=(0, 1))
for cell in (nn.SimpleRNNCell, nn.GRUCell, nn.LSTMCell):
    case(cell.__name__, lambda x, c=cell: nn.RNN(c(4, 3))(x), X, free=(0, 1))
case(
    "both_ways",
    lambda x, n: nn.BiRNN(nn.GRUCell(4, 3), nn.GRUCell(4, 3))(x, sequence_length=n),
    X,
    np.int64([5, 2, 0]),
)
case("long", lambda x: nn.RNN(nn.GRUCell(4, 3))(x), floats(2, 40, 4), free=(0, 1))
case("projected", lambda x: nn.LSTM(4, 3, proj_size=2)(x), X, legacy=False)
