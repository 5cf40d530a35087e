"""The optimizers, and their updates as graphs. The equations are Paddle's."""

from __future__ import annotations

import abc
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import onnx_ir as ir

from ipu_bridge.base.checks import flag, number
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.errors import OptionError

Schedule = Callable[[int], float]  # from the number of steps already taken
_BELOW_ONE = 1 - 1e-7


def _takes_one_argument(function: Schedule) -> bool:
    try:
        inspect.signature(function).bind(0)
    except TypeError:
        return False
    except ValueError:  # a built-in may not say
        pass
    return True


@dataclass(frozen=True)
class Optimizer(abc.ABC):
    learning_rate: float | Schedule = 1e-3
    _: KW_ONLY
    weight_decay: float = 0.0
    max_grad_norm: float | None = None  # of all the gradients together

    kind: ClassVar[str]

    def __post_init__(self) -> None:
        if not callable(self.learning_rate):
            self.rate_at(0)
        elif not _takes_one_argument(self.learning_rate):
            raise OptionError(
                "learning_rate must be a number or a function of the steps taken, such as "
                "`lambda step: 0.1 * 0.99**step`. Paddle's schedulers are neither."
            )
        number("weight_decay", self.weight_decay, 0)
        if self.max_grad_norm is not None:
            number("max_grad_norm", self.max_grad_norm, 1e-30)

    def rate_at(self, step: int) -> float:
        rate = self.learning_rate
        return number("learning_rate", rate(step) if callable(rate) else rate, 0, 1e30)

    def clipped(self, g: Builder, gradients: Sequence[ir.Value]) -> Sequence[ir.Value]:
        if self.max_grad_norm is None:
            return gradients
        squares = [g.reduce("ReduceSum", g.reshape(g.mul(d, d), [-1]), [0]) for d in gradients]
        norm = g.op("Sqrt", functools.reduce(g.add, squares))
        factor = g.div(self.max_grad_norm, g.op("Max", norm, self.max_grad_norm))
        return [g.mul(gradient, factor) for gradient in gradients]

    def _with_decay(self, g: Builder, weight: ir.Value, gradient: ir.Value) -> ir.Value:
        return g.add(gradient, g.mul(weight, self.weight_decay)) if self.weight_decay else gradient

    @property
    @abc.abstractmethod
    def moments(self) -> int:
        """How many tensors of state it keeps for each weight."""

    @abc.abstractmethod
    def scalars(self, step: int) -> list[float]:
        """What changes from step to step, and so is an input of the graph."""

    @abc.abstractmethod
    def update(
        self, g: Builder, gradient: ir.Value, state: Sequence[ir.Value], scalars: Sequence[ir.Value]
    ) -> list[ir.Value]:
        """The new `state`: the weight, then its moments."""

    @abc.abstractmethod
    def popart_values(self) -> dict[str, float]:
        """Its own fixed settings, under PopART's keys."""


@dataclass(frozen=True)
class SGD(Optimizer):
    """`v = momentum * v + g + weight_decay * w`, then `w -= learning_rate * v`."""

    momentum: float = 0.0
    nesterov: bool = False

    kind = "sgd"

    def __post_init__(self) -> None:
        super().__post_init__()
        if flag("nesterov", self.nesterov) and not self.momentum:
            raise OptionError("nesterov needs a momentum.")
        number("momentum", self.momentum, 0, 1)

    @property
    def moments(self) -> int:
        return int(self.momentum > 0)

    def scalars(self, step: int) -> list[float]:
        return [self.rate_at(step)]

    def update(
        self, g: Builder, gradient: ir.Value, state: Sequence[ir.Value], scalars: Sequence[ir.Value]
    ) -> list[ir.Value]:
        weight, *velocity = state
        direction = self._with_decay(g, weight, gradient)
        if velocity:
            velocity = [g.add(g.mul(velocity[0], self.momentum), direction)]
            direction = (
                g.add(direction, g.mul(velocity[0], self.momentum))
                if self.nesterov
                else velocity[0]
            )
        return [g.sub(weight, g.mul(direction, scalars[0])), *velocity]

    def popart_values(self) -> dict[str, float]:
        return {"defaultMomentum": self.momentum, "nesterov": float(self.nesterov)}


@dataclass(frozen=True)
class Adam(Optimizer):
    """Its `weight_decay` is added to the gradient."""

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    kind = "adam"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("beta1", "beta2"):
            number(name, getattr(self, name), 0, _BELOW_ONE)
        number("epsilon", self.epsilon, 1e-30)

    @property
    def moments(self) -> int:
        return 2

    def scalars(self, step: int) -> list[float]:
        """Both bias corrections are moved into the step size and epsilon."""
        rate, root = self.rate_at(step), (1 - self.beta2 ** (step + 1)) ** 0.5
        size = rate * root / (1 - self.beta1 ** (step + 1))
        return [size, self.epsilon * root, 1 - rate * self.weight_decay]

    def update(
        self, g: Builder, gradient: ir.Value, state: Sequence[ir.Value], scalars: Sequence[ir.Value]
    ) -> list[ir.Value]:
        (weight, mean, square), (size, epsilon, shrinkage) = state, scalars
        if self.kind == "adam":
            gradient = self._with_decay(g, weight, gradient)
        elif self.weight_decay:
            weight = g.mul(weight, shrinkage)
        mean = g.add(g.mul(mean, self.beta1), g.mul(gradient, 1 - self.beta1))
        square = g.add(g.mul(square, self.beta2), g.mul(g.mul(gradient, gradient), 1 - self.beta2))
        change = g.div(g.mul(mean, size), g.add(g.op("Sqrt", square), epsilon))
        return [g.sub(weight, change), mean, square]

    def popart_values(self) -> dict[str, float]:
        return {"defaultBeta1": self.beta1, "defaultBeta2": self.beta2, "defaultEps": self.epsilon}


@dataclass(frozen=True)
class AdamW(Adam):
    """Its `weight_decay` shrinks the weights directly."""

    _: KW_ONLY
    weight_decay: float = 0.01

    kind = "adamw"
