"""A small model with BatchNorm, its batches, and every kind of optimizer."""

import numpy as np

from ipu_bridge import SGD, Adam, AdamW
from tests.support import normal, parse

OPTIMIZERS = {
    "sgd": lambda rate, **shared: SGD(rate, **shared),
    "momentum": lambda rate, **shared: SGD(rate, 0.8, **shared),
    "nesterov": lambda rate, **shared: SGD(rate, 0.8, True, **shared),
    "adam": lambda rate, **shared: Adam(rate, epsilon=1e-2, **shared),
    "adamw": lambda rate, **shared: AdamW(rate, epsilon=1e-2, **shared),
}
# The gradient's norm lies on both sides of this in the first steps, so a wrong threshold shows.
MAX_NORM = 0.65
NORMED = parse(
    """g (float[N, 4] x) => (y) {
        a = Gemm(x, w, b) n = BatchNormalization(a, scale, shift, mean, variance)
        h = Tanh(n) y = MatMul(h, v) }""",
    w=normal(4, 6),
    b=normal(6),
    v=normal(6, 3),
    scale=normal(6, seed=1),
    shift=normal(6, seed=2),
    mean=normal(6, seed=3),
    variance=abs(normal(6, seed=4)),
)


def batch(step):
    return normal(24, 4, seed=step), (np.arange(24) + step) % 3


def optimizer_of(name, weight_decay=0.1, max_grad_norm=MAX_NORM):
    return OPTIMIZERS[name](
        lambda step: 0.1 / (1 + step), weight_decay=weight_decay, max_grad_norm=max_grad_norm
    )
