"""How operators that torch's exporter does not know reach the ONNX graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import onnx_ir as ir

_Function = TypeVar("_Function", bound=Callable[..., Any])
TRANSLATIONS: dict[Any, Callable[..., Any]] = {}


def translation(operator: Any) -> Callable[[_Function], _Function]:
    """Register the function that writes `torch.ops.<namespace>.<name>.default` in ONNX.

    It takes the operator's arguments, and calls the operators of an `onnxscript` opset.
    """

    def register(function: _Function) -> _Function:
        TRANSLATIONS[operator] = function
        return function

    return register


def comes_from(node: ir.Node, operator: str) -> bool:
    """Whether the exporter wrote the node for an operator such as "aten.embedding"."""
    return f"[target=torch.ops.{operator}." in node.metadata_props.get("pkg.torch.onnx.fx_node", "")
