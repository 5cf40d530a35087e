"""Operators that carry into the export what only training needs, and the marks that they become."""

from __future__ import annotations

import onnx_ir as ir
import torch
from onnxscript import opset18 as onnx_op
from torch import Tensor

from ipu_bridge.dialect import marks
from ipu_bridge.frontends.torch.translations import comes_from, translation


@torch.library.custom_op("ipu_bridge::stop_gradient", mutates_args=())  # type: ignore[untyped-decorator]
def stop_gradient(x: Tensor) -> Tensor:
    return x.clone()


@torch.library.custom_op("ipu_bridge::training_batch_norm", mutates_args=())  # type: ignore[untyped-decorator]
def training_batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, momentum: float, eps: float
) -> Tensor:
    """It does not write the running statistics. The lowered graph's operator will."""
    return torch.nn.functional.batch_norm(x, None, None, scale, bias, True, momentum, eps)


stop_gradient.register_fake(torch.empty_like)
training_batch_norm.register_fake(lambda x, *_: torch.empty_like(x))


@translation(torch.ops.ipu_bridge.stop_gradient.default)
def _identity(x: Tensor) -> Tensor:
    return onnx_op.Identity(x)


@translation(torch.ops.ipu_bridge.training_batch_norm.default)
def _batch_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, momentum: float, eps: float
) -> Tensor:
    """torch's momentum is the share of the new statistics, and ONNX's that of the old."""
    results = onnx_op.BatchNormalization(
        x, scale, bias, mean, var, epsilon=eps, momentum=1 - momentum, training_mode=1
    )
    return results[0]


def mark_for_training(model: ir.Model) -> None:
    """Say on each node how it trains, since lowering would otherwise train every layer."""
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in graph.all_nodes():
            if comes_from(node, "ipu_bridge.stop_gradient"):
                marks.STOPS_GRADIENT.set(node, True)
            elif node.op_type == "BatchNormalization":
                trains = comes_from(node, "ipu_bridge.training_batch_norm")
                marks.BATCH_STATISTICS.set(node, trains)
                marks.UNBIASED_VARIANCE.set(node, True)
