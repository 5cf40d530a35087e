"""The operators of the dialect, as data.

An operator is listed with the dtypes and attribute values on which PopART 3.4, ONNX opset 11 and
ONNX Runtime's kernels all agree. Forms that one of them refuses or miscomputes are left out:
there is no `auto_pad` or `ceil_mode`, no Slice step, no negative axis, and no Round.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ipu_bridge.base.dtypes import BOOL, DEVICE_DTYPES, F16, F32, I8, I32, U8, U32, DType

OPSET = 11
IR_VERSION = 6
GRAPHCORE = "ai.graphcore"

_FLOATS = frozenset({F32, F16})
_NUMBERS = _FLOATS | {I32}

# The roles of operands. The static ones are read while PopART builds its graph.
DATA, INDICES, CONDITION, STATIC_INTS, STATIC_FLOATS = "d", "i", "c", "s", "f"
STATISTIC = "v"  # a float32 variable that the operator itself updates

# PopART returns int32 positions from these where ONNX says int64. A Cast to int32 suits both.
POSITION_OUTPUTS = {"ArgMax": 0, "ArgMin": 0, "TopK": 1}

# The dtype of every result but the first, where it does not follow the operands.
SIDE_RESULTS = {"BatchNormalization": F32, "Dropout": BOOL}
# PopART refuses a graph input or output whose name holds one of its own markers.
RESERVED_NAME_PARTS = ("___", "lossScaling_", "LossScalingRatio_", "PreviousLossScaling_")


@dataclass(frozen=True)
class Operator:
    dtypes: frozenset[DType]  # of the data operands, which share one
    roles: str = DATA  # a letter for each operand; a final * repeats the one before it
    optional: int = 0  # how many of the last operands may be omitted
    attributes: Mapping[str, Any] = field(default_factory=dict)  # a type, or the allowed values
    domain: str = ""
    exact: bool = False  # its results are among its operands' values, or need no rounding

    def role(self, index: int) -> str:
        roles = self.roles.rstrip("*")
        return roles[min(index, len(roles) - 1)]


def _each(names: str, *args: Any, **kwargs: Any) -> dict[str, Operator]:
    return dict.fromkeys(names.split(), Operator(*args, **kwargs))


_FLAG = (0, 1)
_WINDOW = {"kernel_shape": list, "strides": list, "pads": list}
_REDUCTION = {"axes": list, "keepdims": _FLAG}
_RECURRENT = {"hidden_size": int}

_ELEMENTWISE = {
    **_each("Acos Acosh Asin Asinh Atan Atanh Cos Cosh Sin Sinh Tan Tanh", _FLOATS),
    **_each("Erf Exp Log Reciprocal Sigmoid Softplus Softsign Sqrt", _FLOATS),
    **_each("Ceil Floor Relu IsNaN", _FLOATS, exact=True),
    **_each("IsInf", frozenset({F32}), exact=True),
    **_each("Abs Neg Sign", _NUMBERS, exact=True),
    **_each("Elu LeakyRelu ThresholdedRelu", _FLOATS, attributes={"alpha": float}),
    **_each("HardSigmoid", _FLOATS, attributes={"alpha": float, "beta": float}),
    **_each("Selu", _FLOATS, attributes={"alpha": float, "gamma": float}),
    **_each("Clip", frozenset({F32}), "dff", optional=2),
    **_each("Add Sub Mul Div", _NUMBERS, "dd"),
    **_each("Mod", _NUMBERS, "dd", attributes={"fmod": _FLAG}),
    **_each("Pow", _FLOATS, "dd"),
    **_each("Max Min", _FLOATS, "dd", exact=True),
    **_each("Equal", _NUMBERS | {BOOL}, "dd", exact=True),
    **_each("Less Greater", _NUMBERS, "dd", exact=True),
    **_each("Not", frozenset({BOOL}), exact=True),
    **_each("And Or", frozenset({BOOL}), "dd", exact=True),
    **_each("Where", _NUMBERS, "cdd", exact=True),
    **_each("Cast", DEVICE_DTYPES, attributes={"to": int}),
    **_each("Gelu GeluErf Swish", _FLOATS, domain=GRAPHCORE),
    **_each("NearbyInt", _FLOATS, domain=GRAPHCORE, exact=True),
    **_each("BitwiseNot", frozenset({I32}), domain=GRAPHCORE),
    **_each("BitwiseAnd BitwiseOr BitwiseXor", frozenset({I32}), "dd", domain=GRAPHCORE),
}

_MOVEMENT = {
    **_each("Identity", DEVICE_DTYPES, exact=True),
    **_each("Reshape Expand Tile", DEVICE_DTYPES, "ds", exact=True),
    **_each("Transpose", DEVICE_DTYPES, attributes={"perm": list}, exact=True),
    **_each("Concat", DEVICE_DTYPES, "d*", attributes={"axis": int}, exact=True),
    **_each("Split", DEVICE_DTYPES, attributes={"axis": int, "split": list}, exact=True),
    **_each("Slice", DEVICE_DTYPES, "dsss", exact=True),
    **_each("Pad", _NUMBERS, "dsf", 1, {"mode": ("constant", "reflect", "edge")}, exact=True),
    **_each("Gather", _NUMBERS | {U32, BOOL, I8, U8}, "di", 0, {"axis": int}, exact=True),
    **_each("ScatterElements", _NUMBERS | {U32}, "did", 0, {"axis": int}, exact=True),
    **_each("Reverse", DEVICE_DTYPES, "d", 0, {"dimensions": list}, GRAPHCORE, exact=True),
    **_each("Subsample", DEVICE_DTYPES, "d", 0, {"strides": list}, GRAPHCORE, exact=True),
}

_REDUCTIONS = {
    **_each("ReduceSum ReduceProd", _NUMBERS, attributes=_REDUCTION),
    **_each("ReduceMax ReduceMin", _NUMBERS, attributes=_REDUCTION, exact=True),
    **_each("ReduceMean", _FLOATS, attributes=_REDUCTION),
    **_each("ArgMax ArgMin", _NUMBERS, attributes={"axis": int, "keepdims": _FLAG}, exact=True),
    **_each("TopK", _NUMBERS, "ds", 0, {"axis": int, "largest": _FLAG}, exact=True),
    **_each("CumSum", frozenset({F32}), "ds", 0, {"exclusive": _FLAG, "reverse": _FLAG}),
    **_each("Softmax LogSoftmax", _FLOATS, attributes={"axis": int}),
    # Operands: updates, indices of the same shape, and the tensor that they are reduced into.
    "ScatterReduce": Operator(
        _NUMBERS,
        "did",
        attributes={"axis": int, "axis_size": int, "reduction": ("sum", "mul", "max", "min")},
        domain=GRAPHCORE,
    ),
}

_LAYERS = {
    **_each("MatMul", _FLOATS, "dd"),
    **_each("Gemm", _FLOATS, "ddd", 1, {"transB": _FLAG}),
    **_each("Conv", _FLOATS, "ddd", 1, {**_WINDOW, "dilations": list, "group": int}),
    **_each("ConvTranspose", _FLOATS, "ddd", 1, {**_WINDOW, "output_padding": list, "group": int}),
    **_each("AveragePool", _FLOATS, attributes=_WINDOW),
    **_each("MaxPool", _FLOATS, attributes=_WINDOW, exact=True),
    **_each("GlobalAveragePool", _FLOATS),
    **_each("GlobalMaxPool", _FLOATS, exact=True),
    # These two are for training only. The five results are Y, the new running mean and variance
    # (which PopART copies back into the operands), and the batch's mean and inverse deviation.
    **_each("BatchNormalization", _FLOATS, "dddvv", 0, {"epsilon": float, "momentum": float}),
    **_each("Dropout", _FLOATS, attributes={"ratio": float}),
    "GroupNormalization": Operator(
        _FLOATS, "ddd", 0, {"num_groups": int, "epsilon": float}, GRAPHCORE
    ),
    # Operands: the data, an empty roi, and scales; PopART can round `sizes` one short.
    "Resize": Operator(
        _FLOATS,
        "dff",
        attributes={
            "mode": ("nearest", "linear"),
            "coordinate_transformation_mode": ("asymmetric", "half_pixel", "align_corners"),
            "nearest_mode": ("floor",),
        },
    ),
    # Forward only, with the default activations; sequence_lens (operand 4) stays omitted.
    **_each("LSTM", _FLOATS, "ddddidd", 4, _RECURRENT),
    **_each("GRU", _FLOATS, "ddddid", 3, {**_RECURRENT, "linear_before_reset": _FLAG}),
    **_each("RNN", _FLOATS, "ddddid", 3, _RECURRENT),
}

OPERATORS: Mapping[str, Operator] = {**_ELEMENTWISE, **_MOVEMENT, **_REDUCTIONS, **_LAYERS}
ELEMENTWISE = frozenset(_ELEMENTWISE)
MOVEMENT = frozenset(_MOVEMENT)
