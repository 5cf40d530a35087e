"""Make a live layer's dropout readable in its saved program.

Saving marks every dropout as switched off, and writes one along axes as random numbers.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import paddle
from paddle import nn


@contextlib.contextmanager
def made_explicit(layer: Any) -> Iterator[None]:
    """The caller restores the sublayers' attributes."""
    for part in layer.sublayers(include_self=True):
        if not part.training:
            if isinstance(part, nn.LSTM | nn.GRU | nn.SimpleRNN):
                part.dropout = 0.0
            elif isinstance(part, nn.Dropout) and part.mode == "upscale_in_train":
                part.p = 0.0  # Paddle 2 does not export through the function below
        elif type(part) in (nn.Dropout2D, nn.Dropout3D):
            vars(part)["forward"] = types.MethodType(_drop_channels, part)
    original = paddle._C_ops.dropout

    def only_if_random(x: Any, seed: Any, p: Any, is_test: bool, mode: str, *more: Any) -> Any:
        if is_test:
            return x * (1.0 if mode == "upscale_in_train" else 1 - p)
        if isinstance(p, int | float) and p == 1:
            return x * 0.0
        return original(x, seed, p, is_test, mode, *more)

    paddle._C_ops.dropout = only_if_random
    try:
        yield
    finally:
        paddle._C_ops.dropout = original


def _drop_channels(self: Any, input: Any) -> Any:  # Paddle's export goes by these names
    shape = [1] * len(input.shape)
    channels = 1 if self.data_format.startswith("NC") else -1
    shape[0], shape[channels] = input.shape[0], input.shape[channels]
    return input * nn.functional.dropout(paddle.ones(shape, input.dtype), self.p)
