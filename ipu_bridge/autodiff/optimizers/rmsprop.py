"""RMSprop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import onnx_ir as ir

from ipu_bridge.autodiff.optimizers.base import (
    Optimizer,
    Scalars,
    average_scalars,
    moving_average,
    with_decay,
)
from ipu_bridge.base.checks import flag, number
from ipu_bridge.dialect.builder import Builder


@dataclass(frozen=True)
class RMSprop(Optimizer):
    """Divides the gradient by its root mean square, as torch does. `weight_decay` is added first.

    Its moments are the mean square, the mean if `centered`, and the velocity if it has a
    `momentum`. With `tf_variant` it follows TensorFlow: the mean square starts at one, `epsilon`
    is under the root, and the velocity has the learning rate in it.
    """

    alpha: float = 0.99
    epsilon: float = 1e-8
    momentum: float = 0.0
    centered: bool = False
    _: KW_ONLY
    tf_variant: bool = False

    shared_settings = ("max_grad_norm", "centered", "tf_variant")

    def __post_init__(self) -> None:
        super().__post_init__()
        number("alpha", self.alpha, 0, 1)
        number("epsilon", self.epsilon, 1e-30)
        number("momentum", self.momentum, 0, 1)
        flag("centered", self.centered)
        flag("tf_variant", self.tf_variant)

    @property
    def kind(self) -> str:
        return "centered_rmsprop" if self.centered else "rmsprop"

    @property
    def initial_moments(self) -> tuple[float, ...]:
        moments = [1.0 if self.tf_variant else 0.0]
        if self.centered:
            moments.append(0.0)
        if self.momentum:
            moments.append(0.0)
        return tuple(moments)

    def scalars(self, step: int) -> dict[str, float]:
        own = {"rate": self.rate_at(step), "epsilon": self.epsilon, "momentum": self.momentum}
        return own | average_scalars("alpha", self.alpha) | self._decay_scalars(step)

    def update(
        self, g: Builder, gradient: ir.Value, state: Sequence[ir.Value], scalars: Scalars
    ) -> list[ir.Value]:
        weight, square, *others = state
        gradient = with_decay(g, gradient, weight, scalars)
        variance = moving_average(g, square, g.mul(gradient, gradient), scalars, "alpha")
        moments = [variance]
        if self.centered:
            mean = moving_average(g, others.pop(0), gradient, scalars, "alpha")
            variance = g.sub(variance, g.mul(mean, mean))
            moments.append(mean)
        if self.tf_variant:
            root = g.op("Sqrt", g.add(variance, scalars["epsilon"]))
            change = g.mul(g.div(gradient, root), scalars["rate"])
        else:
            change = g.div(gradient, g.add(g.op("Sqrt", variance), scalars["epsilon"]))
        if others:
            change = g.add(g.mul(others[0], scalars["momentum"]), change)
            moments.append(change)
        if not self.tf_variant:
            change = g.mul(change, scalars["rate"])
        return [g.sub(weight, change), *moments]

    def popart_values(self) -> dict[str, float]:
        return {
            "defaultAlpha": self.alpha,
            "defaultMomentum": self.momentum,
            "defaultEps": self.epsilon,
        }
