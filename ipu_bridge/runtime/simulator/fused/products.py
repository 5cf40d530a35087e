"""Products whose results need no copy, where the device has a view and ONNX Runtime would copy."""

from __future__ import annotations

import onnx_ir as ir

from ipu_bridge.dialect.standard import StandardGraph
from ipu_bridge.dialect.values import attributes, dims, is_constant, operands
from ipu_bridge.runtime.simulator.fused.matching import Names, private

# A larger weight takes longer to split than many runs take to split their results.
_LARGEST_WEIGHT_PER_RESULT = 4


def products_by_part(out: StandardGraph, name: Names, split: ir.Node) -> list[str] | None:
    """A product for each part of the columns. ONNX Runtime splits the constants as it loads."""
    product = private(operands(split)[0], "Gemm")
    if not product or attributes(split)["axis"] != 1:
        return None
    (x, *parameters), attrs = operands(product), attributes(product)
    rows, depth = dims(x)
    if rows * _LARGEST_WEIGHT_PER_RESULT < depth:
        return None
    widths = [dims(part)[1] for part in split.outputs]
    is_per_column = all(dims(bias) == (sum(widths),) for bias in parameters[1:])
    if not (is_per_column and all(widths) and all(map(is_constant, parameters))):
        return None
    parts = [
        out.multi("Split", len(widths), name(value), out.ints(widths), axis=axis)
        for value, axis in zip(parameters, (0 if attrs.get("transB") else 1, 0), strict=False)
    ]
    return [out.op("Gemm", name(x), *own, **attrs) for own in zip(*parts, strict=True)]


def product_as_output(out: StandardGraph, name: Names, reshape: ir.Node) -> str | None:
    """An output, such as logits, is computed in its own shape."""
    product, shape = private(operands(reshape)[0], "Gemm"), dims(reshape.outputs[0])
    if not product or not reshape.outputs[0].is_graph_output() or len(operands(product)) != 2:
        return None
    x, weight = operands(product)
    if shape[-1:] != dims(product.outputs[0])[-1:] or len(shape) < 2:
        return None
    rows = out.reshape(name(x), (*shape[:-1], dims(x)[1]))
    return out.op("FusedMatMul", rows, name(weight), **attributes(product))
