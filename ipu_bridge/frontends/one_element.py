"""Tell a one-element parameter of an ONNX file from the constants that are stored like it."""

from __future__ import annotations

import math
import re

import onnx_ir as ir

# Exporters keep a parameter's own name, and make one up for a constant.
_MADE_UP_NAME = re.compile(
    r"^[\d/_]|::|/y:0$|const|scalar|^val_\d|^(full|convert_element_type|p2o\.)|(^|[^a-z])eps",
    re.IGNORECASE,
)
_SMALLEST, _LARGEST = 1e-3, 1e4  # past these are epsilons and masks
_GELU_FACTORS = (0.044715, math.sqrt(2 / math.pi), 1.702)


def resembles_a_parameter(value: ir.Value, number: float) -> bool:
    name, size = value.name or "", abs(number)
    if _MADE_UP_NAME.search(name) or not (size == 0 or _SMALLEST < size < _LARGEST):
        return False
    if re.search(r"\.[a-z]", name, re.IGNORECASE):  # an attribute of a submodule
        return True
    readers = {use.node.op_type for use in value.uses()}
    if size == 0:  # a gate or a bias at its start; as a constant it would be pointless
        return readers <= {"Add", "Mul"}
    if number == 1:
        return readers <= {"Mul", "Div"}
    return not _is_ordinary_scale(size)


def _is_ordinary_scale(size: float) -> bool:
    """A whole number, its root, or the reciprocal of either, such as 6, 0.5 or 1 / sqrt(48)."""
    square = max(size, 1 / size) ** 2
    candidates = [(square, round(square)), *((size, factor) for factor in _GELU_FACTORS)]
    return any(math.isclose(a, b, rel_tol=1e-5) for a, b in candidates)
