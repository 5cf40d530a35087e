"""`compile` and `load`: from the user's arguments to a `Model`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ipu_bridge.base.files import StrPath
from ipu_bridge.base.options import DEFAULT_TIMEOUT, Options
from ipu_bridge.compilation import Compilation
from ipu_bridge.executable import archive
from ipu_bridge.executable.executable import Executable
from ipu_bridge.frontends.preprocess import Preprocess
from ipu_bridge.model import Model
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
    batch_size: int | None = None,
    preprocess: str | Preprocess | Mapping[str, str | Preprocess] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    cache_dir: StrPath | None = None,
) -> Model:
    """Lower a model to the graph that PopART accepts, ready to run.

    With static shapes this compiles at once. With free dimensions it compiles at the first call,
    and again for each new shape.

    Args:
        source: the path of an ONNX or TinyMaix file, or of a Paddle file, prefix or folder; ONNX as
            bytes or a ModelProto; a `paddle.nn.Layer`; or a `torch.nn.Module`.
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
        batch_size: the rows of a micro-batch; a call then takes any number, split and padded.
        preprocess: how uint8 images become the input, on the device; see `Preprocess`.
        timeout: seconds to wait for IPUs that are busy.
        cache_dir: where Poplar keeps what it compiled, for the next run.
    """
    options = Options.among(locals())
    chosen = devices.choose(device, timeout, cache_dir)
    compilation = Compilation(
        source, options, input_shapes, example_inputs, constant_inputs, preprocess
    )
    model = model_of(compilation, chosen)
    chosen.announce()
    return model


def load(
    path: StrPath,
    *,
    device: str = "auto",
    timeout: float = DEFAULT_TIMEOUT,
    cache_dir: StrPath | None = None,
) -> Model:
    """Open a file that `Model.save` wrote. The other arguments are those of `compile`."""
    chosen = devices.choose(device, timeout, cache_dir)
    model = model_of(archive.load(path), chosen)
    chosen.announce()
    return model


def model_of(source: Compilation | Executable, device: devices.Device) -> Model:
    if isinstance(source, Compilation):
        source.settle_precision()
        if (shapes := source.static_shapes) is None:
            return Model(source.declared_signature, source.options, device, source.build)
        source = source.build(shapes)
    return Model(source.signature, source.options, device, source)
