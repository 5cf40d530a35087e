"""Compare a compiled model with its source, layer by layer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir
import onnxruntime as ort

from ipu_bridge.base.dtypes import Array
from ipu_bridge.compiler.request import Request
from ipu_bridge.dialect import traversal
from ipu_bridge.dialect.layers import Layer
from ipu_bridge.dialect.standard import quiet_session_options
from ipu_bridge.frontends.source import Source
from ipu_bridge.inspection.auto_precision import settle_precision
from ipu_bridge.inspection.errors import Deviation, layer_deviations
from ipu_bridge.inspection.layer_outputs import LayerOutputs
from ipu_bridge.inspection.trials import Trial, trial_of
from ipu_bridge.lowering.rules import RANDOM
from ipu_bridge.runtime.devices import SIMULATOR, Device
from ipu_bridge.runtime.runner import open_session


@dataclass(frozen=True)
class Comparison:
    layer: str
    op_type: str
    tensor: str
    error: float
    largest: float  # of the reference
    status: str  # "ok", "overflows" or "drifts"


def check(source: Source, request: Request, device: Device) -> tuple[list[Comparison], str]:
    """Each layer's error on the examples, and a description of what it was compared with."""
    trial = trial_of(source, settle_precision(source, request), "The check")
    with contextlib.closing(open_session(device, vars(request.options))) as session:
        exposed = LayerOutputs(trial.variant(), session)

        def compared(expected: Iterator[Mapping[str, Array]]) -> dict[Layer, Deviation]:
            got = (exposed.run(sample)[1] for sample in trial.samples)
            return layer_deviations(zip(got, expected, strict=True))

        try:
            reference = "the source model, run by ONNX Runtime"
            found = compared(_source_tensors(trial, [x.tensor for x in exposed.variant.layers]))
        except _NoSourceRun:
            reference = "the simulator in float32, since ONNX Runtime cannot run the source model"
            full = LayerOutputs(trial.in_float32(), open_session(SIMULATOR, {}))
            found = compared(map(full.by_tensor, trial.samples))
    if random := _after_random_numbers(trial):
        found = {layer: error for layer, error in found.items() if layer.tensor not in random}
        reference += ", leaving out those that depend on random numbers"
    tolerance = request.options.tolerance
    return [_comparison(*pair, tolerance) for pair in found.items()], reference


def _after_random_numbers(trial: Trial) -> set[str | None]:
    """The tensors that differ from run to run, whatever the precision."""
    every = {**trial.feeds[0], **trial.request.constants}
    source = trial.source.graph({name: x.shape for name, x in every.items()})
    random: set[ir.Value] = set()
    for node in source.graph:
        is_drawn = node.op_type in RANDOM and "seed" not in node.attributes
        if is_drawn or not random.isdisjoint(traversal.reads(node)):
            random.update(node.outputs)
    return {value.name for value in random}


def _comparison(layer: Layer, deviation: Deviation, tolerance: float) -> Comparison:
    status = "ok" if deviation.error <= tolerance else "drifts"
    status = "overflows" if deviation.saturates else status
    return Comparison(*layer[:3], deviation.error, deviation.largest, status)


class _NoSourceRun(Exception):
    """ONNX Runtime cannot run the source."""


def _source_tensors(trial: Trial, names: Sequence[str]) -> Iterator[dict[str, Array]]:
    """What ONNX Runtime gives for the source graph as it is, for each micro-batch."""
    every = [{**feeds, **trial.request.constants} for feeds in trial.feeds]
    source = trial.source.graph({name: x.shape for name, x in every[0].items()})
    try:
        proto = ir.to_proto(source)
        del proto.graph.output[:]
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        options = quiet_session_options(threads=0, optimize=False)
        session = ort.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
        for feeds in every:
            yield dict(zip(names, session.run(list(names), feeds), strict=True))
    except Exception as error:  # a newer opset, a missing kernel, over 2 GiB: no other base
        raise _NoSourceRun from error
