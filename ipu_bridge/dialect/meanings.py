"""Write a dialect node, `ai.graphcore` included, in standard ONNX.

ONNX Runtime does the arithmetic for the simulator and for constant folding. It is given opset 20,
which has fast kernels for what `ai.graphcore` provides.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ipu_bridge.base.dtypes import Dims
from ipu_bridge.dialect.operators import OPERATORS
from ipu_bridge.dialect.standard import StandardGraph


def write_standard(
    out: StandardGraph,
    op_type: str,
    inputs: Sequence[str],
    attrs: Mapping[str, Any],
    shapes: Sequence[Dims],
) -> list[str]:
    """Write a dialect node whose floats are float32 and whose results have these shapes."""
    if meaning := OPERATORS[op_type].standard:
        result = meaning(out, shapes[0], *inputs, **attrs)
        return result if isinstance(result, list) else [result]
    # Since opset 11, ONNX has turned these attributes into operands.
    attrs = dict(attrs)
    moved = [out.ints(attrs.pop(name)) for name in ("axes", "split") if name in attrs]
    return out.multi(op_type, len(shapes), *inputs, *moved, **attrs)
