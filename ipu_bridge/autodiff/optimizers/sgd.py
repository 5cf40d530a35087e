"""Stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import onnx_ir as ir

from ipu_bridge.autodiff.optimizers.base import Optimizer, Scalars, with_decay
from ipu_bridge.base.checks import flag, number
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.errors import OptionError


@dataclass(frozen=True)
class SGD(Optimizer):
    """`v = momentum * v + (1 - dampening) * (g + weight_decay * w)`; `w -= learning_rate * v`.

    As in PopART, and unlike in torch, `dampening` also applies to the first step and without a
    momentum.
    """

    momentum: float = 0.0
    nesterov: bool = False
    _: KW_ONLY
    dampening: float = 0.0

    optional_scalars: ClassVar[Mapping[str, float]] = {"decay": 0.0, "undamped": 1.0}

    def __post_init__(self) -> None:
        super().__post_init__()
        if flag("nesterov", self.nesterov) and not self.momentum:
            raise OptionError("nesterov needs a momentum.")
        number("momentum", self.momentum, 0, 1)
        number("dampening", self.dampening, 0, 1)

    @property
    def kind(self) -> str:
        return "sgd"

    @property
    def initial_moments(self) -> tuple[float, ...]:
        return (0.0,) if self.momentum else ()

    def scalars(self, step: int) -> dict[str, float]:
        scalars = {"rate": self.rate_at(step), "momentum": self.momentum}
        if self.dampening:
            scalars["undamped"] = 1 - self.dampening
        return scalars | self._decay_scalars(step)

    def update(
        self, g: Builder, gradient: ir.Value, state: Sequence[ir.Value], scalars: Scalars
    ) -> list[ir.Value]:
        weight, *velocity = state
        direction = gradient = with_decay(g, gradient, weight, scalars)
        if "undamped" in scalars:
            direction = g.mul(direction, scalars["undamped"])
        if velocity:
            direction = g.add(g.mul(velocity[0], scalars["momentum"]), direction)
            velocity = [direction]
        if self.nesterov:
            direction = g.add(gradient, g.mul(direction, scalars["momentum"]))
        return [g.sub(weight, g.mul(direction, scalars["rate"])), *velocity]

    def popart_values(self) -> dict[str, float]:
        values = {"defaultMomentum": self.momentum, "nesterov": float(self.nesterov)}
        if self.dampening:
            values["defaultDampening"] = self.dampening
        return values
