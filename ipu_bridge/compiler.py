"""`compile`: from a source model and the user's arguments to a `Model`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ipu_bridge.compilation import Compilation
from ipu_bridge.model import Model
from ipu_bridge.options import Options
from ipu_bridge.runtime import devices


def compile(
    source: Any,
    *,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    example_inputs: Any = None,
    constant_inputs: Mapping[str, Any] | None = None,
    outputs: str | Sequence[str] | None = None,
    precision: str = "fp32",
    keep_fp32: str | Iterable[str] | None = None,
    tolerance: float = Options.tolerance,
    device: str = "auto",
    target: str = "mk2",
    num_ipus: int | str = "auto",
    split_at: str | Sequence[str] | None = None,
    batches_per_step: int = 1,
    replicas: int = 1,
    pipelining: bool = True,
    partials: str = "float",
    available_memory_proportion: float = Options.available_memory_proportion,
) -> Model:
    """Lower a model to the graph that PopART accepts, ready to run.

    With static shapes this compiles at once. With free dimensions it compiles at the first call,
    and again for each new shape.

    Args:
        source: the path of an ONNX file or of a Paddle file, prefix or folder; ONNX as bytes or a
            ModelProto; a `paddle.nn.Layer`; or a `torch.nn.Module`.
        input_shapes: shapes by input name, to fix free dimensions.
        example_inputs: tensors, in order or by name, whose shapes do the same.
        constant_inputs: tensors by input name, built into the graph; they leave the signature.
        outputs: names of tensors at which to end the model, in place of its own outputs.
        precision: "fp32"; "fp16"; or "auto", which is "fp16" but for the layers that must stay in
            float32 for `example_inputs` to come out within `tolerance`.
        keep_fp32: node names and operator types that stay in float32 under "fp16".
        tolerance: the largest error that "auto" accepts, as a share of an output's largest value.
        device: "auto", "ipu", "ipu_model" or "simulator".
        target: the IPU to plan for: "mk1", "mk2", "bow" or "c600".
        num_ipus: the IPUs of one replica; "auto" is the fewest estimated to fit.
        split_at: the layers that begin the second and later IPUs, in place of the planner's.
        batches_per_step: micro-batches that one call runs in turn, joined along axis 0.
        replicas: copies of the model that each take their share of a call.
        pipelining: whether IPUs overlap micro-batches, when a step has one for each.
        partials: "float" or "half", for the running sums of half-precision products.
        available_memory_proportion: the share of a tile that one product's temporaries may take.
    """
    options = Options.among(locals())
    chosen = devices.choose(device)
    return model_of(
        Compilation(source, options, input_shapes, example_inputs, constant_inputs), chosen
    )


def model_of(compilation: Compilation, device: devices.Device) -> Model:
    compilation.settle_precision()
    if (shapes := compilation.static_shapes) is None:
        return Model(compilation.declared_signature, device, compilation.build)
    executable = compilation.build(shapes)
    return Model(executable.signature, device, executable)
