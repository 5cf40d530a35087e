"""Activations, and the products and convolutions that an optimiser fuses with their neighbours."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ipu_bridge.dialect.values import dims, rank
from ipu_bridge.errors import Unsupported
from ipu_bridge.lowering.registry import Context, rule
from ipu_bridge.lowering.rules.activations import hard_swish
from ipu_bridge.lowering.rules.convolution import conv
from ipu_bridge.lowering.rules.matmul import gemm
from ipu_bridge.lowering.rules.microsoft.domain import DOMAIN
from ipu_bridge.lowering.rules.windows import Ints

# The activations that can be fused, each with its parameters in order.
_ACTIVATIONS = {
    "Clip": ("min", "max"),
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "HardSwish": (),
    "LeakyRelu": ("alpha",),
    "Relu": (),
    "Selu": ("alpha", "gamma"),
    "Sigmoid": (),
    "Softplus": (),
    "Softsign": (),
    "Tanh": (),
    "ThresholdedRelu": ("alpha",),
}


@rule("Gelu", "BiasGelu", domain=DOMAIN)
def gelu(g: Context, x: ir.Value, bias: ir.Value | None = None) -> ir.Value:
    return g.op("GeluErf", x if bias is None else g.add(x, bias))


@rule("FastGelu", domain=DOMAIN)
def fast_gelu(g: Context, x: ir.Value, bias: ir.Value | None = None) -> ir.Value:
    return g.op("Gelu", x if bias is None else g.add(x, bias))


@rule("QuickGelu", domain=DOMAIN)
def quick_gelu(g: Context, x: ir.Value, *, alpha: float = 1.702) -> ir.Value:
    return g.mul(x, g.op("Sigmoid", x if alpha == 1 else g.mul(x, alpha)))


@rule("FusedMatMul", "TransposeMatMul", domain=DOMAIN)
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


@rule("FusedGemm", domain=DOMAIN)
def fused_gemm(
    g: Context,
    a: ir.Value,
    b: ir.Value,
    c: ir.Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> ir.Value:
    y = gemm(g, a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    given = (activation_alpha, activation_beta, activation_gamma)
    return _activated(g, y, activation, [number for number in given if number is not None])


@rule("FusedConv", domain=DOMAIN)
def fused_conv(
    g: Context,
    x: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None = None,
    residual: ir.Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> ir.Value:
    y = conv(
        g,
        x,
        weight,
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    y = y if residual is None else g.add(y, residual)
    return _activated(g, y, activation, activation_params)


def _activated(g: Context, x: ir.Value, name: str, parameters: Sequence[float]) -> ir.Value:
    if not name:
        return x
    if name not in _ACTIVATIONS:
        raise Unsupported(f"its activation {name!r} is not one of {', '.join(_ACTIVATIONS)}")
    names = _ACTIVATIONS[name]
    if len(parameters) != len(names):
        raise Unsupported(f"its {name} has {len(parameters)} parameter(s) and needs {len(names)}")
    if name == "HardSwish":
        return hard_swish(g, x)
    if name == "Clip":
        return g.op("Clip", x, *parameters)
    return g.op(name, x, **dict(zip(names, parameters, strict=True)))
