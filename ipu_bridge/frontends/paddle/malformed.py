"""Find what is wrong with an operation whose rule has crashed.

A saved program comes with no schema. So an operation is compared with its rule's signature, and
with the conventions that Paddle's operators share for axes, windows and slices.
"""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.rule_arguments import argument_fault
from ipu_bridge.dialect.values import constant, dims, dtype, rank

_Arguments = Mapping[str, Any]  # a rule's operands and attributes, by its parameters' names

# The number of spatial axes, for operators whose name does not end in 2d or 3d.
_SPATIAL_AXES = {
    "linear_interp": 1,
    **dict.fromkeys(["bilinear_interp", "bicubic_interp", "unfold", "unpool"], 2),
    **dict.fromkeys(["pixel_unshuffle", "prior_box", "yolo_box"], 2),
    "trilinear_interp": 3,
}
_PER_SPATIAL_AXIS = ("strides", "dilations", "kernel_size", "kernel_sizes", "ksize")
_AXES = ("axis", "axes", "axis1", "axis2", "dim", "perm", "input_dim_idx")
_ADDING_AN_AXIS = ("stack", "unsqueeze", "diag_embed")
_TAKING_ARRAYS = ("array", "assign", "while")  # an array of tensors has no declared type


def operation_fault(
    op_type: str, rule: Callable[..., Any], operands: Sequence[Any], attributes: _Arguments
) -> str | None:
    """Why the operation is not valid, or None if nothing shows that."""
    if fault := argument_fault(rule, operands, attributes):
        return fault
    tensors = [value for value in _flattened(operands) if isinstance(value, ir.Value)]
    if any(value.shape is None for value in tensors):
        if any(word in op_type for word in _TAKING_ARRAYS):
            return None
        return "one of its operands is not declared as a dense tensor"
    arguments = {**inspect.signature(rule).bind_partial(None, *operands).arguments, **attributes}
    faults = [*_count_faults(arguments)]
    if tensors and op_type != "cross":  # cross writes its default axis as 9
        faults += _axis_faults(op_type, tensors[0], arguments)
        faults += _window_faults(op_type, tensors[0], arguments)
        if re.fullmatch("bitwise_.*_shift", op_type) and dtype(tensors[0]).kind not in "iu":
            faults.append(f"it shifts {dtype(tensors[0])}, which is not an integer type")
    return faults[0] if faults else None


def _flattened(operands: Sequence[Any]) -> list[Any]:
    return [item for o in operands for item in (o if isinstance(o, list) else [o])]


def _integers(given: Any) -> list[int] | None:
    """The integers in an attribute or a constant operand."""
    data = constant(given) if isinstance(given, ir.Value) else np.asarray(given, object)
    items = [] if data is None else data.ravel().tolist()
    return items if data is not None and all(isinstance(i, int) for i in items) else None


def _count_faults(arguments: _Arguments) -> Iterator[str]:
    axes, shape = _integers(arguments.get("axes")), _integers(arguments.get("shape"))
    for name in ("starts", "ends", "steps", "strides"):
        bounds = _integers(arguments.get(name))
        if axes is not None and bounds is not None and len(bounds) != len(axes):
            yield f"its {name} {bounds} are not one for each of its axes {axes}"
    values = arguments.get("values")
    if shape is not None and isinstance(values, list) and len(values) != math.prod(shape):
        yield f"its {len(values)} values do not fill the shape {shape}"
    literals = [arguments[name] for name in ("value", "values") if name in arguments]
    if not all(isinstance(item, int | float | ir.Value) for item in _flattened(literals)):
        yield "its value is not a number, or a list of numbers"


def _axis_faults(op_type: str, x: ir.Value, arguments: _Arguments) -> Iterator[str]:
    for name in _AXES:
        axes = _integers(arguments.get(name)) or []
        limit = rank(x) + len(axes) if op_type.startswith(_ADDING_AN_AXIS) else rank(x)
        if not all(-limit <= axis < limit for axis in axes):
            yield f"its {name} {axes} does not fit an operand of rank {rank(x)}"
        elif name == "perm" and name in arguments and len(axes) != rank(x):
            yield f"its perm {axes} does not fit an operand of rank {rank(x)}"


def _window_faults(op_type: str, x: ir.Value, arguments: _Arguments) -> Iterator[str]:
    named = re.search(r"(?:conv|pool)([23])d", op_type)
    count = int(named[1]) if named else _SPATIAL_AXES.get(op_type.removeprefix("legacy_"))
    if count is None:
        if "interp" in op_type and rank(x) < 3:
            yield f"its operand of rank {rank(x)} has no spatial axis"
        return
    for value in (x, arguments.get("weight")):
        if value is not None and rank(value) != count + 2:
            yield f"an operand has the shape {list(dims(value))}, but needs rank {count + 2}"
    lists = {name: arguments.get(name) for name in _PER_SPATIAL_AXIS}
    if "pool" in op_type and arguments.get("size") is not None:
        lists["kernel_size"] = arguments["size"]
    if op_type.startswith("fractional"):
        lists["output_size"] = arguments.get("output_size")
    for name, given in lists.items():
        sizes = _integers(given)
        least = 0 if op_type.startswith("fractional") else 1  # 0 lets Paddle choose the kernel
        if sizes is not None and (len(sizes) != count or min(sizes) < least):
            yield f"its {name} {sizes} is not {count} numbers of at least {least}"
    paddings = _integers(arguments.get("paddings"))
    if paddings is not None and len(paddings) not in (count, 2 * count):
        yield f"its paddings {paddings} do not fit {count} spatial axes"
