"""Three small Paddle nets, each with its training step here and in Paddle."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import nn

import ipu_bridge

set_threads = paddle.base.core.set_num_threads


def convolutional() -> nn.Layer:
    def block(channels: int, filters: int) -> list[nn.Layer]:
        return [
            nn.Conv2D(channels, filters, 3, padding=1),
            nn.BatchNorm2D(filters),
            nn.ReLU(),
            nn.MaxPool2D(2),
        ]

    return nn.Sequential(*block(3, 16), *block(16, 32), nn.Flatten(), nn.Linear(2048, 10))


class Encoder(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, 0.0), 2)
        self.head = nn.Linear(128, 10)

    def forward(self, x: Any) -> Any:
        return self.head(self.encoder(x).mean(1))


class Recurrent(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(64, 128), nn.Linear(128, 10)

    def forward(self, x: Any) -> Any:
        return self.head(self.lstm(x)[0][:, -1])


NETS = {
    "conv + BatchNorm": (convolutional, (32, 3, 32, 32)),
    "transformer": (Encoder, (8, 64, 128)),
    "LSTM": (Recurrent, (32, 32, 64)),
}


def eager_step(layer: nn.Layer, optimizer: Any, x: Any, labels: Any) -> None:
    nn.functional.cross_entropy(layer(x), labels).backward()
    optimizer.step()
    optimizer.clear_grad()


def steps(name: str) -> dict[str, Callable[[], object]]:
    (make, shape), rng = NETS[name], np.random.default_rng(0)
    layer, x = make(), paddle.to_tensor(rng.normal(size=shape).astype(np.float32))
    labels = paddle.to_tensor(rng.integers(0, 10, shape[0]))
    trainer = ipu_bridge.Trainer(
        layer, example_inputs=x, loss="cross_entropy", optimizer=ipu_bridge.Adam(1e-4)
    )
    optimizer = paddle.optimizer.Adam(1e-4, parameters=layer.parameters())
    return {
        "ours": partial(trainer.step, x, labels),
        "peer": partial(eager_step, layer, optimizer, x, labels),
    }
