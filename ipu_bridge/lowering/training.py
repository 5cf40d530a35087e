"""What lowering does differently for a graph that will be trained."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ipu_bridge.dialect.builder import Builder

KEPT_PREFIX = "output/"  # of the port for a model's output, in a graph that ends in a loss
# Builds the loss from the model's outputs, and appends inputs for the labels to the graph.
Objective = Callable[[Builder, Sequence[ir.Value]], ir.Value]


@dataclass(frozen=True)
class Training:
    """Which weights a graph trains, against which loss, and in which mode."""

    variables: Collection[str]  # the source's initializers that change: weights and statistics
    objective: Objective | None = None
    evaluating: bool = False  # BatchNorm and Dropout then behave as in inference
    master_weights: bool = True  # variables are float32 whatever the source has
    keeps_outputs: bool = False  # they then follow the loss, as the state's new values always do
