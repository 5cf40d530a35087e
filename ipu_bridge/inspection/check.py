"""Compare a compiled model with its source, layer by layer."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir
import onnxruntime as ort

from ipu_bridge.base.dtypes import Array
from ipu_bridge.compiler.request import Request
from ipu_bridge.dialect.layers import Layer
from ipu_bridge.dialect.standard import quiet_session_options
from ipu_bridge.frontends.source import Source
from ipu_bridge.inspection.auto_precision import settle_precision
from ipu_bridge.inspection.errors import largest, relative_error, saturates
from ipu_bridge.inspection.layer_outputs import LayerOutputs
from ipu_bridge.inspection.trials import trial_of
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
        _, got = LayerOutputs(trial.variant(), session).run(trial.sample)
    reference = "the source model, run by ONNX Runtime"
    feeds = {**trial.feeds, **request.constants}
    model = source.graph({name: x.shape for name, x in feeds.items()})
    expected = _source_tensors(model, feeds, [layer.tensor for layer in got])
    if expected is None:
        reference = "the simulator in float32, since ONNX Runtime cannot run the source model"
        full = LayerOutputs(trial.variant(precision="fp32"), open_session(SIMULATOR, {}))
        expected = {layer.tensor: array for layer, array in full.run(trial.sample)[1].items()}
    return _compare(got, expected, request.options.tolerance), reference


def _compare(
    got: Mapping[Layer, Array], expected: Mapping[str, Array], tolerance: float
) -> list[Comparison]:
    """`expected` is by the source's tensor names."""
    rows = []
    for layer, array in got.items():
        if (wanted := expected.get(layer.tensor)) is None:
            continue
        error = relative_error(array, wanted, layer.is_mask)
        status = "ok" if error <= tolerance else "drifts"
        if not layer.is_mask and saturates(array, wanted):
            status = "overflows"
        rows.append(Comparison(*layer[:3], error, largest(wanted), status))
    return rows


def _source_tensors(
    source: ir.Model, inputs: Mapping[str, Array], names: Sequence[str]
) -> dict[str, Array] | None:
    """What ONNX Runtime gives for the source graph as it is, or None if it cannot run that."""
    try:
        proto = ir.to_proto(source)
        del proto.graph.output[:]
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        options = quiet_session_options(threads=0, optimize=False)
        session = ort.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
        return dict(zip(names, session.run(list(names), dict(inputs)), strict=True))
    except Exception:  # a newer opset, a missing kernel, over 2 GiB: they share no other base
        return None
