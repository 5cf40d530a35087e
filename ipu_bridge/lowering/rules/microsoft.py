"""The fused operators that ONNX Runtime's optimiser leaves in the models that it saves."""

from __future__ import annotations

import onnx_ir as ir

from ipu_bridge.dialect.values import dims, rank
from ipu_bridge.errors import Unsupported
from ipu_bridge.lowering.idioms.norms import layer_norm
from ipu_bridge.lowering.registry import Context, rule
from ipu_bridge.lowering.rules.normalization import rms_normalization

_DOMAIN = "com.microsoft"


@rule("Gelu", "BiasGelu", domain=_DOMAIN)
def gelu(g: Context, x: ir.Value, bias: ir.Value | None = None) -> ir.Value:
    return g.op("GeluErf", x if bias is None else g.add(x, bias))


@rule("FastGelu", domain=_DOMAIN)
def fast_gelu(g: Context, x: ir.Value, bias: ir.Value | None = None) -> ir.Value:
    return g.op("Gelu", x if bias is None else g.add(x, bias))


@rule("QuickGelu", domain=_DOMAIN)
def quick_gelu(g: Context, x: ir.Value, *, alpha: float = 1.702) -> ir.Value:
    return g.mul(x, g.op("Sigmoid", x if alpha == 1 else g.mul(x, alpha)))


@rule("FusedMatMul", domain=_DOMAIN)
def fused_matmul(
    g: Context,
    a: ir.Value,
    b: ir.Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> ir.Value:
    def matrices(x: ir.Value, batch_flag: int, flag: int, new_axis: int) -> ir.Value:
        if rank(x) == 1:
            return g.unsqueeze(x, [new_axis])
        x = g.move_axis(x, 0, -2) if batch_flag else x
        return g.move_axis(x, -1, -2) if flag else x

    y = g.op("MatMul", matrices(a, transBatchA, transA, 0), matrices(b, transBatchB, transB, 1))
    kept = [size for size, x in zip(dims(y)[-2:], (a, b), strict=True) if rank(x) > 1]
    y = g.reshape(y, [*dims(y)[:-2], *kept])
    return y if alpha == 1 else g.mul(y, alpha)


def _skip_sum(g: Context, x: ir.Value, skip: ir.Value, bias: ir.Value | None) -> ir.Value:
    if g.wants(1) or g.wants(2):
        raise Unsupported("its statistics are read, which ONNX Runtime gives only in training")
    return g.add(x if bias is None else g.add(x, bias), skip)


@rule("SkipLayerNormalization", domain=_DOMAIN)
def skip_layer_normalization(
    g: Context,
    x: ir.Value,
    skip: ir.Value,
    scale: ir.Value,
    shift: ir.Value | None = None,
    bias: ir.Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[ir.Value | None, ...]:
    total = _skip_sum(g, x, skip, bias)
    return layer_norm(g, total, rank(total) - 1, epsilon, scale, shift), None, None, total


@rule("SkipSimplifiedLayerNormalization", domain=_DOMAIN)
def skip_rms_normalization(
    g: Context,
    x: ir.Value,
    skip: ir.Value,
    scale: ir.Value,
    bias: ir.Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[ir.Value | None, ...]:
    total = _skip_sum(g, x, skip, bias)
    return rms_normalization(g, total, scale, epsilon=epsilon), None, None, total
