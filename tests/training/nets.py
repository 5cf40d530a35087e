"""Three small Paddle networks, each with a batch."""

import numpy as np
import paddle
from paddle import nn


def convolutional():
    def block(channels, filters):
        return (
            nn.Conv2D(channels, filters, 3, padding=1, bias_attr=False),
            nn.BatchNorm2D(filters),
            nn.ReLU(),
            nn.MaxPool2D(2),
        )

    return nn.Sequential(*block(2, 4), *block(4, 6), nn.Flatten(), nn.Linear(24, 5))


class Encoder(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 8, padding_idx=0)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu"), 2)
        self.head = nn.Linear(8, 5)

    def forward(self, ids):
        return self.head(self.encoder(self.embedding(ids)).mean(1))


class Recurrent(nn.Layer):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 4, 2, "bidirect"), nn.Linear(8, 5)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def made(name, seed=0, rows=8):
    """The layer, and a function from a step's number to its inputs and labels."""
    paddle.seed(seed)
    layer = {"conv": convolutional, "encoder": Encoder, "lstm": Recurrent}[name]()

    def batch(step):
        rng = np.random.default_rng(step)
        shape = {"conv": (rows, 2, 8, 8), "encoder": (rows, 6), "lstm": (rows, 5, 3)}[name]
        x = rng.integers(0, 11, shape) if name == "encoder" else rng.normal(size=shape).astype("f4")
        return x, rng.integers(0, 5, rows)

    return layer, batch
