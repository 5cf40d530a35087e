import numpy as np
from paddle import nn

from . import case, floats

X, LENGTHS = floats(3, 5, 4), np.int64([5, 2, 0])

for cell in (nn.SimpleRNN, nn.GRU, nn.LSTM):
    name = cell.__name__
    case(name, lambda x, c=cell: c(4, 3)(x), X, free=(0, 1))
    case(
        f"{name}_deep",
        lambda x, n, c=cell: c(4, 3, 2, "bidirect")(x, sequence_length=n),
        X,
        LENGTHS,
    )
    case(f"{name}_time_major", lambda x, c=cell: c(4, 3, time_major=True)(x), X)
case("relu", lambda x: nn.SimpleRNN(4, 3, activation="relu")(x), X)
case("state", lambda x, n: nn.GRU(4, 4)(x, x[:, 0][None], n), X, LENGTHS)
case("cells", lambda x: [c(4, 3)(x[:, 0]) for c in (nn.SimpleRNNCell, nn.GRUCell, nn.LSTMCell)], X)
