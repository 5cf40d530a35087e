"""What all optimizers share: a learning rate, weight decay and gradient clipping."""

from __future__ import annotations

import abc
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import onnx_ir as ir

from ipu_bridge.base.checks import number
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.errors import OptionError

Schedule = Callable[[int], float]  # from the number of steps already taken
Scalars = Mapping[str, ir.Value]  # the graph's inputs for what `Optimizer.scalars` gives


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
    """The settings of an update rule, and the rule itself as a graph."""

    learning_rate: float | Schedule = 1e-3
    _: KW_ONLY
    weight_decay: float = 0.0
    max_grad_norm: float | None = None  # of all the gradients together

    # The fields that shape the graph or its state. All groups and all steps must agree on them.
    shared_settings: ClassVar[tuple[str, ...]] = ("max_grad_norm",)
    # Scalars whose terms cost a pass over the weights, with the value at which they do nothing.
    # `scalars` leaves out those that are not in use, and `update` then leaves out their terms.
    optional_scalars: ClassVar[Mapping[str, float]] = {"decay": 0.0}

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
        squares = [sum_of_squares(g, gradient) for gradient in gradients]
        norm = g.op("Sqrt", functools.reduce(g.add, squares))
        factor = g.div(self.max_grad_norm, g.op("Max", norm, self.max_grad_norm))
        return [g.mul(gradient, factor) for gradient in gradients]

    def _decay_scalars(self, step: int) -> dict[str, float]:
        return {"decay": self.weight_decay} if self.weight_decay else {}

    @property
    @abc.abstractmethod
    def kind(self) -> str:
        """Its name in a checkpoint. With the number of moments, it says what each of them is."""

    @property
    @abc.abstractmethod
    def initial_moments(self) -> tuple[float, ...]:
        """What each of the tensors that it keeps for a weight is filled with at first."""

    @property
    def moments(self) -> int:
        """How many tensors of state it keeps for each weight."""
        return len(self.initial_moments)

    @abc.abstractmethod
    def scalars(self, step: int) -> dict[str, float]:
        """The numbers in the update. They are inputs of the graph, so they are free to change."""

    @abc.abstractmethod
    def update(
        self, g: Builder, gradient: ir.Value, state: Sequence[ir.Value], scalars: Scalars
    ) -> list[ir.Value]:
        """The new `state`: the weight, then its moments.

        There is a velocity among them if any group has a momentum, even where this one has none.
        """

    @abc.abstractmethod
    def popart_values(self) -> dict[str, float]:
        """The settings that are its own, under PopART's keys."""


def with_decay(g: Builder, direction: ir.Value, weight: ir.Value, scalars: Scalars) -> ir.Value:
    if "decay" not in scalars:
        return direction
    return g.add(direction, g.mul(weight, scalars["decay"]))


def sum_of_squares(g: Builder, x: ir.Value) -> ir.Value:
    return g.reduce("ReduceSum", g.reshape(g.mul(x, x), [-1]), [0])


def average_scalars(name: str, kept: float) -> dict[str, float]:
    """The two factors of a moving average. Float32 would lose digits in taking one from 1."""
    return {name: kept, f"1 - {name}": 1 - kept}


def moving_average(
    g: Builder, average: ir.Value, x: ir.Value, scalars: Scalars, name: str
) -> ir.Value:
    return g.add(g.mul(average, scalars[name]), g.mul(x, scalars[f"1 - {name}"]))
