"""Compare a compiled model with its source, layer by layer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir
import onnxruntime as ort

from ipu_bridge.base.dtypes import Array
from ipu_bridge.dialect.layers import Layer
from ipu_bridge.dialect.standard import quiet_session_options
from ipu_bridge.inspection.errors import largest, relative_error, saturates


@dataclass(frozen=True)
class Comparison:
    layer: str
    op_type: str
    tensor: str
    error: float
    largest: float  # of the reference
    status: str  # "ok", "overflows" or "drifts"


def compare(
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


def source_tensors(
    source: ir.Model, inputs: Mapping[str, Array], names: Sequence[str]
) -> dict[str, Array] | None:
    """By ONNX Runtime on the source graph as it is; None if that cannot run it."""
    try:
        proto = ir.to_proto(source)
        del proto.graph.output[:]
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        options = quiet_session_options(threads=0, optimize=False)
        session = ort.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
        return dict(zip(names, session.run(list(names), dict(inputs)), strict=True))
    except Exception:  # a newer opset, a missing kernel, over 2 GiB: they share no other base
        return None
