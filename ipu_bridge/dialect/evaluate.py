"""Evaluate one dialect node on constants, at any dtype.

NumPy does what shape arithmetic and weight layout need, with views where it can. ONNX Runtime
does the rest, at a few milliseconds a node.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ipu_bridge.base.dtypes import F32, I64, Array, Dims, DType
from ipu_bridge.dialect.broadcasts import unrepeated
from ipu_bridge.dialect.meanings import write_standard
from ipu_bridge.dialect.operators import ELEMENTWISE, OPERATORS
from ipu_bridge.dialect.standard import StandardGraph


def evaluate(
    op_type: str,
    inputs: Sequence[Array | None],
    attrs: Mapping[str, Any],
    results: Sequence[tuple[DType, Dims]],
) -> list[Array]:
    if op_type in ELEMENTWISE:  # an axis along which every operand repeats is computed once
        cores = [None if data is None else unrepeated(data) for data in inputs]
        ((element, shape),) = results
        smaller = np.broadcast_shapes(*(core.shape for core in cores if core is not None))
        if smaller != shape:
            (core,) = _compute(op_type, cores, attrs, [(element, smaller)])
            return [np.broadcast_to(core, shape)]
    return _compute(op_type, inputs, attrs, results)


def _compute(
    op_type: str,
    inputs: Sequence[Array | None],
    attrs: Mapping[str, Any],
    results: Sequence[tuple[DType, Dims]],
) -> list[Array]:
    with np.errstate(all="ignore"):
        if function := OPERATORS[op_type].numpy:
            found = function(*inputs, **attrs)
            outputs = found if isinstance(found, list) else [found]
        else:
            outputs = _with_onnx_runtime(op_type, inputs, attrs, results)
        return [np.asarray(o, element) for o, (element, _) in zip(outputs, results, strict=False)]


def _with_onnx_runtime(
    op_type: str,
    inputs: Sequence[Array | None],
    attrs: Mapping[str, Any],
    results: Sequence[tuple[DType, Dims]],
) -> list[Array]:
    def computed_as(element: DType) -> DType:
        """ONNX Runtime lacks many kernels for the other dtypes."""
        return F32 if element.kind == "f" else I64

    graph = StandardGraph()
    names = ["" if a is None else graph.constant(a, computed_as(a.dtype)) for a in inputs]
    outputs = write_standard(graph, op_type, names, attrs, [shape for _, shape in results])
    for name, (element, shape) in zip(outputs, results, strict=False):
        graph.output(name, computed_as(element), shape)
    return graph.session(threads=1, optimize=False).run(None, {})
