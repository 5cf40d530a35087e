"""How a graph is trained."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from ipu_bridge.autodiff.backward import Backward
from ipu_bridge.autodiff.losses import Loss
from ipu_bridge.autodiff.optimizers import Groups


@dataclass(frozen=True)
class Recipe:
    """The choices that concern training, as opposed to compiling."""

    loss: Loss
    optimizer: Groups
    accumulation: int
    loss_scale: float
    recompute: bool
    stochastic_rounding: bool = False
    offload_optimizer_state: bool = False
    keeps_outputs: bool = False  # whether a step gives the model's outputs beside the loss
    kept_gradients: tuple[str, ...] = ()  # the weights whose gradients it gives too


@dataclass(frozen=True)
class Gradients:
    """The backward pass of a graph whose first output is the loss."""

    recipe: Recipe
    seed: ir.Value  # the gradient of the loss itself, which is the loss scale
    backward: Backward
    by_weight: Mapping[str, ir.Value]  # by the source's names; only those that the loss reaches
