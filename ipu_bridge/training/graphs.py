"""The lowered graph of one training or evaluation step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from ipu_bridge.autodiff.backward import Backward, differentiate
from ipu_bridge.autodiff.losses import Loss
from ipu_bridge.autodiff.optimizers import Optimizer
from ipu_bridge.base.dtypes import F32, Array, Dims
from ipu_bridge.base.options import Options
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.rewrite import problem
from ipu_bridge.dialect.values import dims, new_value
from ipu_bridge.errors import CompileError, OptionError
from ipu_bridge.executable.executable import Executable
from ipu_bridge.interface.signature import Signature
from ipu_bridge.lowering.pipeline import lower
from ipu_bridge.lowering.training import Training
from ipu_bridge.planner.plan import Plan
from ipu_bridge.planner.stages import TrainingLoad


@dataclass(frozen=True)
class Recipe:
    """How to train, as opposed to how to compile."""

    loss: Loss
    optimizer: Optimizer
    accumulation: int
    loss_scale: float
    recompute: bool


@dataclass(frozen=True)
class StepGraph:
    """The executable's one output is the loss; its last input is the labels, if there are any."""

    executable: Executable
    variables: Mapping[str, ir.Value]  # by the source's names
    seed: ir.Value  # the gradient of the loss: its scale
    backward: Backward | None

    @property
    def graph(self) -> ir.Graph:
        return self.executable.model.graph

    @property
    def gradients(self) -> dict[str, ir.Value]:
        found = self.backward.gradients if self.backward else {}
        return {name: found[value] for name, value in self.variables.items() if value in found}


def step_graph(
    source: ir.Model,
    shapes: Mapping[str, Dims],
    constants: Mapping[str, Array],
    options: Options,
    recipe: Recipe,
    training: Training,
) -> StepGraph:
    lowered = lower(source, shapes, constants, options, training)
    graph = lowered.model.graph
    variables = {name: v for v in graph.initializers.values() if (name := marks.TRAINABLE.get(v))}
    (loss,), backward, load = graph.outputs, None, None
    seed = new_value(F32, dims(loss), "loss scale")
    if training.evaluating:
        options = replace(options, replicas=1)
    else:
        backward = differentiate(graph, {loss: seed}, list(variables.values()))
        if not backward.gradients:
            raise OptionError(
                "No weight gets a gradient: the loss does not depend smoothly on any."
            )
        load = TrainingLoad(recipe.optimizer.moments, recipe.accumulation, recipe.recompute)
    plan = Plan(graph, options, backward, load)
    plan.place()
    signature = Signature.of_ports(lowered.inputs, lowered.outputs)
    executable = Executable(lowered.model, signature, options, lowered.layers, plan.report())
    if executable.report.pipelined:
        _require_one_stage_each(variables)
    return StepGraph(executable, variables, seed, backward)


def _require_one_stage_each(variables: Mapping[str, ir.Value]) -> None:
    for name, value in variables.items():
        readers = [node for node in value.consumers() if "__pipeline_stage" in node.attributes]
        if len({node.attributes["__pipeline_stage"].value for node in readers}) > 1:
            cause = f"it shares the weight {name!r} with another IPU, which a pipeline cannot"
            way_out = "Freeze it, keep its layers together with split_at, or set pipelining=False."
            raise CompileError([problem(readers[-1], cause, way_out)])
