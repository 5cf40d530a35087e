"""Changes of dtype."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx import numpy_helper

from ipu_bridge.base.dtypes import BF16, DEVICE_DTYPES, F32, F64, I64, U64, Array, DType
from ipu_bridge.dialect.values import absent, constant, dtype, new_absent
from ipu_bridge.errors import Refusal, Unsupported
from ipu_bridge.lowering.registry import Context, rule

# The dtypes that a run-time value may have; a later pass narrows the 64-bit ones.
COMPUTABLE = DEVICE_DTYPES | {I64, U64, F64}


@rule("Cast")
def cast(
    g: Context, x: ir.Value, *, to: int, saturate: int = 1, round_mode: str = "up"
) -> ir.Value:
    target = ir.DataType(to).numpy()
    if target == dtype(x):
        return x
    data = constant(x)
    if (tensor := absent(x)) is not None and to != ir.DataType.STRING:
        return new_absent(tensor.as_type(F32 if target == BF16 else target))
    if target == BF16 and data is None:
        return _round_to_bfloat16(g, g.cast(x, F32))
    if {dtype(x), target} <= COMPUTABLE:
        return g.cast(x, target)
    if to == ir.DataType.STRING:
        raise Unsupported("it makes strings, which the IPU does not have")
    if data is None:
        raise no_such_dtype(dtype(x) if target in COMPUTABLE else target)
    if to == ir.DataType.FLOAT8E8M0:
        return g.const(numpy_helper.to_float8e8m0(data.astype(F32), bool(saturate), round_mode))
    return g.const(convert(data, target, saturate=bool(saturate)))


@rule("CastLike")
def cast_like(
    g: Context, x: ir.Value, like: ir.Value, *, saturate: int = 1, round_mode: str = "up"
) -> ir.Value:
    # Only the source graph can tell bfloat16 from the float32 that carries it.
    declared = g.node.inputs[1]
    is_bfloat16 = declared is not None and declared.dtype == ir.DataType.BFLOAT16
    to = ir.DataType.from_numpy(BF16 if is_bfloat16 else dtype(like))
    return cast(g, x, to=to, saturate=saturate, round_mode=round_mode)


@rule("BitCast")
def bit_cast(g: Context, x: ir.Value, *, to: int) -> ir.Value:
    source, target = dtype(x), ir.DataType(to).numpy()
    if source.itemsize != target.itemsize:
        raise Refusal(f"{source} cannot be reinterpreted as {target}, which has another width")
    if (data := constant(x)) is not None:
        return g.const(data.view(target).astype(F32 if target == BF16 else target))
    if source == target or ({source.kind, target.kind} <= set("biu") and source.itemsize <= 4):
        return g.cast(x, target)
    raise Unsupported(f"PopART cannot reinterpret the bits of {source} as {target}")


def no_such_dtype(element: DType) -> Refusal:
    return Unsupported(f"it needs {element} at run time, which PopART cannot compute with")


def convert(data: Array, target: DType, *, saturate: bool) -> Array:
    """Cast a constant from or to a dtype that the device lacks."""
    if data.dtype.kind in "OSU":
        numbers = [int(s) if target.kind in "iu" else float(s) for s in data.ravel().tolist()]
        data = np.array(numbers).reshape(data.shape)
    elif data.dtype not in COMPUTABLE:
        data = data.astype(F32)
    if saturate and target.name.startswith("float8"):
        return np.asarray(numpy_helper.saturate_cast(data, target))
    return data.astype(target).astype(F32 if target == BF16 else target)


def _round_to_bfloat16(g: Context, x: ir.Value) -> ir.Value:
    """Round to bfloat16's 8 significant bits, ties to even, by Veltkamp's splitting."""
    with g.full_precision():
        # Large numbers are scaled down meanwhile, or the product would overflow.
        scale = g.where(g.op("Greater", g.op("Abs", x), 1), np.float32(2**-32), 1)
        scaled = g.mul(x, scale)
        spread = g.mul(scaled, 2**16 + 1)
        rounded = g.div(g.sub(spread, g.sub(spread, scaled)), scale)
        return g.where(g.op("IsInf", x), x, rounded)
