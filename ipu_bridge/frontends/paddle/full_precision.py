"""Keep a rule's arithmetic in float32, whatever precision the model is compiled in."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import onnx_ir as ir

from ipu_bridge.dialect import marks
from ipu_bridge.frontends.paddle.emitter import Emitter

_Function = TypeVar("_Function", bound=Callable[..., Any])


def full_precision(function: _Function) -> _Function:
    @functools.wraps(function)
    def marking(g: Emitter, *operands: Any, **attributes: Any) -> Any:
        known = len(g.nodes)
        results = function(g, *operands, **attributes)
        for node in ir.traversal.RecursiveGraphIterator(g.nodes[known:]):  # type: ignore[arg-type]
            marks.FULL_PRECISION.set(node, True)
        return results

    return cast(_Function, marking)
