"""What a trainer works out before its first step: where its graph ends, and what runs it."""

from __future__ import annotations

import functools
from dataclasses import replace

import onnx_ir as ir

from ipu_bridge.autodiff.losses import LOSSES
from ipu_bridge.autodiff.recipe import Recipe
from ipu_bridge.base.options import Options
from ipu_bridge.compiler.building import recorded
from ipu_bridge.compiler.request import Request
from ipu_bridge.compiler.training import build_training, training_entries
from ipu_bridge.errors import (
    OptionError,
)
from ipu_bridge.executable.constants import ConstantPool
from ipu_bridge.executable.executable import (
    Executable,
)
from ipu_bridge.frontends.source import Source
from ipu_bridge.runtime import devices
from ipu_bridge.runtime.popart import instances
from ipu_bridge.runtime.runner import Runner

_HALF_LOSS_SCALE = 256.0


def ending_at_loss(
    options: Options, loss: str, graph: ir.Graph, source: Source, keeps_outputs: bool
) -> Options:
    if loss not in LOSSES and loss in {value.name for node in graph for value in node.outputs}:
        own = graph.outputs[: len(graph.outputs) - len(source.state)]
        others = options.outputs or [value.name or "" for value in own]
        return replace(options, outputs=(loss, *others) if keeps_outputs else (loss,))
    if loss not in (*LOSSES, "output"):
        raise OptionError(
            f"loss must be one of {(*LOSSES, 'output')}, or a tensor's name; got {loss!r}."
        )
    return options


def default_loss_scale(options: Options, graph: ir.Graph) -> float:
    has_halves = any(value.dtype == ir.DataType.FLOAT16 for value in graph.initializers.values())
    return _HALF_LOSS_SCALE if options.precision == "fp16" or has_halves else 1


def make_runners(
    source: Source,
    request: Request,
    recipe: Recipe,
    device: devices.Device,
    trained: frozenset[str],
) -> tuple[Runner, Runner]:
    """The runner that trains these tensors, and the one that evaluates."""
    build = functools.partial(build_training, source, request, recipe, trained, ConstantPool())
    executable = Executable(training_entries(request, recipe), recorded(request))
    runner = Runner(executable, device, build)
    # Under poprun the IPUs run nothing unless all processes do, but each evaluates by itself.
    if device.kind != "simulator" and instances.are_several():
        return runner, Runner(executable, devices.SIMULATOR, build)
    return runner, runner
