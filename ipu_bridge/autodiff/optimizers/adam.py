"""Adam and the optimizers that are built on its two moments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from ipu_bridge.autodiff.optimizers.base import (
    Optimizer,
    Scalars,
    average_scalars,
    moving_average,
    sum_of_squares,
    with_decay,
)
from ipu_bridge.base.checks import flag, number
from ipu_bridge.dialect.builder import Builder

_BELOW_ONE = 1 - 1e-7
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Adam(Optimizer):
    """Its `weight_decay` is added to the gradient."""

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    _: KW_ONLY
    bias_correction: bool = True

    shared_settings = ("max_grad_norm", "bias_correction")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("beta1", "beta2"):
            number(name, getattr(self, name), 0, _BELOW_ONE)
        number("epsilon", self.epsilon, 1e-30)
        flag("bias_correction", self.bias_correction)

    @property
    def kind(self) -> str:
        return "adam"

    @property
    def initial_moments(self) -> tuple[float, ...]:
        return (0.0, 0.0)

    def scalars(self, step: int) -> dict[str, float]:
        return self._moment_scalars(step, self.rate_at(step)) | self._decay_scalars(step)

    def update(
        self, g: Builder, gradient: ir.Value, state: Sequence[ir.Value], scalars: Scalars
    ) -> list[ir.Value]:
        weight, *moments = state
        gradient = with_decay(g, gradient, weight, scalars)
        change, *moments = _adam_step(g, gradient, moments, scalars)
        return [g.sub(weight, change), *moments]

    def popart_values(self) -> dict[str, float]:
        return {"defaultBeta1": self.beta1, "defaultBeta2": self.beta2, "defaultEps": self.epsilon}

    def _moment_scalars(self, step: int, size: float) -> dict[str, float]:
        """Both bias corrections are moved into the step size and epsilon."""
        epsilon = self.epsilon
        if self.bias_correction:
            root = (1 - self.beta2 ** (step + 1)) ** 0.5
            size, epsilon = size * root / (1 - self.beta1 ** (step + 1)), epsilon * root
        betas = average_scalars("beta1", self.beta1) | average_scalars("beta2", self.beta2)
        return {"size": size, "epsilon": epsilon, **betas}


@dataclass(frozen=True)
class AdamW(Adam):
    """Its `weight_decay` shrinks the weights directly."""

    _: KW_ONLY
    weight_decay: float = 0.01

    optional_scalars: ClassVar[Mapping[str, float]] = {"shrinkage": 1.0}

    @property
    def kind(self) -> str:
        return "adamw"

    def update(
        self, g: Builder, gradient: ir.Value, state: Sequence[ir.Value], scalars: Scalars
    ) -> list[ir.Value]:
        weight, *moments = state
        if "shrinkage" in scalars:
            weight = g.mul(weight, scalars["shrinkage"])
        change, *moments = _adam_step(g, gradient, moments, scalars)
        return [g.sub(weight, change), *moments]

    def _decay_scalars(self, step: int) -> dict[str, float]:
        if not self.weight_decay:
            return {}
        return {"shrinkage": 1 - self.rate_at(step) * self.weight_decay}


@dataclass(frozen=True)
class LAMB(Adam):
    """AdamW's step, rescaled for each tensor to `learning_rate` times the norm of its weights.

    That norm counts as at most `max_weight_norm`. Where it is zero, the step is not rescaled.
    """

    epsilon: float = 1e-6
    _: KW_ONLY
    weight_decay: float = 0.01
    max_weight_norm: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_weight_norm is not None:
            number("max_weight_norm", self.max_weight_norm, 0)

    @property
    def kind(self) -> str:
        return "lamb"

    @property
    def weight_norm_limit(self) -> float:
        """`max_weight_norm` as a number that float32 can hold."""
        if self.max_weight_norm is None:
            return _LARGEST_FLOAT
        return min(self.max_weight_norm, _LARGEST_FLOAT)

    def scalars(self, step: int) -> dict[str, float]:
        own = {"rate": self.rate_at(step), "limit": self.weight_norm_limit}
        return own | self._moment_scalars(step, 1.0) | self._decay_scalars(step)

    def update(
        self, g: Builder, gradient: ir.Value, state: Sequence[ir.Value], scalars: Scalars
    ) -> list[ir.Value]:
        weight, *moments = state
        direction, *moments = _adam_step(g, gradient, moments, scalars)
        direction = with_decay(g, direction, weight, scalars)
        wanted = g.op("Min", g.op("Sqrt", sum_of_squares(g, weight)), scalars["limit"])
        length = g.op("Sqrt", sum_of_squares(g, direction))
        is_rescaled = g.op("Greater", g.op("Min", wanted, length), 0.0)
        trust = g.div(g.where(is_rescaled, wanted, 1.0), g.where(is_rescaled, length, 1.0))
        return [g.sub(weight, g.mul(direction, g.mul(trust, scalars["rate"]))), *moments]

    def popart_values(self) -> dict[str, float]:
        return super().popart_values() | {"defaultMaxWeightNorm": self.weight_norm_limit}


def _adam_step(
    g: Builder, gradient: ir.Value, moments: Sequence[ir.Value], scalars: Scalars
) -> list[ir.Value]:
    """The step, and then the new moments."""
    mean = moving_average(g, moments[0], gradient, scalars, "beta1")
    square = moving_average(g, moments[1], g.mul(gradient, gradient), scalars, "beta2")
    root = g.add(g.op("Sqrt", square), scalars["epsilon"])
    return [g.div(g.mul(mean, scalars["size"]), root), mean, square]
