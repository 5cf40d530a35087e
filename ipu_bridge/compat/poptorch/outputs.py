"""What a call returns of the results of its micro-batches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch

from ipu_bridge.base.dtypes import Array, Dims
from ipu_bridge.compat.poptorch.enums import OutputMode
from ipu_bridge.compat.poptorch.errors import Error


@dataclass(frozen=True)
class Selection:
    """An output mode, for calls in which each replica runs `turns` micro-batches."""

    mode: OutputMode
    period: int
    turns: int
    replicas: int

    def __post_init__(self) -> None:
        if self.mode == OutputMode.EveryN and self.turns % self.period:
            raise Error(
                f"OutputMode.EveryN has the period {self.period}, which must divide the "
                f"{self.turns} micro-batches that a replica runs in a call."
            )

    def of(self, joined: Array, shape: Dims) -> torch.Tensor:
        """The chosen results of this shape, joined along axis 0. A single scalar stays one."""
        if self.turns * self.replicas == 1:
            return as_result(joined)
        each = joined.reshape(self.turns, self.replicas, *shape)
        if self.mode == OutputMode.Final:
            each = each[-1:]
        elif self.mode == OutputMode.Sum:
            each = each.sum(axis=0, keepdims=True, dtype=each.dtype)
        elif self.mode == OutputMode.EveryN:
            each = each[self.period - 1 :: self.period]
        count = len(each) * self.replicas
        if count > 1:
            shape = (count * shape[0], *shape[1:]) if shape else (count,)
        return as_result(each.reshape(shape))


def as_result(array: Array) -> torch.Tensor:
    """A copy in the dtype that PopTorch returns, which has at most 32 bits."""
    narrow = {np.int64: np.int32, np.float64: np.float32}.get(array.dtype.type, array.dtype)
    copy = np.array(array, narrow)
    if array.dtype == np.int64 and not np.array_equal(copy, array):
        raise Error("A result holds an integer outside int32, in which integers are returned.")
    return torch.from_numpy(copy)


def refuse_backward(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise Error(
        "backward() cannot be called explicitly on a wrapped model's results. Each call of a "
        "poptorch.trainingModel already runs the backward pass and the update."
    )
