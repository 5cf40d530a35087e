"""Train a Paddle CNN on scikit-learn's handwritten digits. Needs the `paddle` and `demo` extras.

python examples/train_digits.py [--precision fp16]
mpiexec -n 2 python examples/train_digits.py
"""

from __future__ import annotations

import argparse
import math

import numpy as np
import paddle
from paddle import nn
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import ipu_bridge

EPOCHS, BATCH = 10, 32


def network() -> nn.Layer:
    def block(channels: int, filters: int) -> list[nn.Layer]:
        conv = nn.Conv2D(channels, filters, 3, padding=1, bias_attr=False)
        return [conv, nn.BatchNorm2D(filters), nn.ReLU(), nn.MaxPool2D(2)]

    return nn.Sequential(
        *block(1, 16), *block(16, 32), nn.Flatten(), nn.Dropout(0.2), nn.Linear(128, 10)
    )


def train(precision: str) -> float:
    """The accuracy on the test images."""
    paddle.seed(0)
    np.random.seed(0)  # the loader shuffles with it
    digits = load_digits()
    images = np.float32(digits.images[:, None] / 16)
    train_x, test_x, train_y, test_y = train_test_split(images, digits.target, random_state=0)

    trainer = ipu_bridge.Trainer(
        network(),
        example_inputs=train_x[:BATCH],
        loss="cross_entropy",
        optimizer=ipu_bridge.SGD(lambda step: 0.05 * math.exp(-step / 200), momentum=0.9),
        precision=precision,
    )
    mine = [paddle.to_tensor(trainer.shard(array)) for array in (train_x, train_y)]
    loader = paddle.io.DataLoader(
        paddle.io.TensorDataset(mine), batch_size=BATCH, shuffle=True, drop_last=True
    )
    trainer.fit(loader, EPOCHS)

    model = ipu_bridge.compile(trainer, precision=precision, batch_size=BATCH)
    return float((model(test_x).argmax(1) == test_y).mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=("fp32", "fp16"), default="fp32")
    print(f"Test accuracy: {train(parser.parse_args().precision):.1%}")
