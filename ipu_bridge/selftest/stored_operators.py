"""Dialect operators that the lowering avoids, but that files of earlier releases hold."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from ipu_bridge.base.dtypes import I32, I64, Array
from ipu_bridge.base.options import Options
from ipu_bridge.compiler.building import planned
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.operators import IR_VERSION, OPSET
from ipu_bridge.dialect.values import dims, dtype, new_value
from ipu_bridge.dialect.verify import verify
from ipu_bridge.executable.executable import Variant
from ipu_bridge.interface.signature import Signature
from ipu_bridge.lowering.passes.naming import finalize_names
from ipu_bridge.lowering.pipeline import Lowered
from ipu_bridge.selftest.cases import Case, Fixed, spread

_X = spread(3, 8)
CASES = [
    *(Case(op_type, (_X,), {}, 1) for op_type in ("Asinh", "Sinh", "Softplus")),
    Case("Acosh", (abs(_X) + 1.5,), {}, 1),
    Case("Atanh", (_X / 2.5,), {}, 1),
    Case("CumSum", (_X, Fixed(1)), {}, 1),
    Case("TopK", (_X, Fixed([3])), {"axis": 1, "largest": 1}, 2),
]


def as_they_are(cases: Sequence[Case], target: str) -> tuple[Variant, Mapping[str, Array]]:
    """A variant with each case as one node of the dialect, and its inputs."""
    graph = ir.Graph([], [], nodes=[], name="graph", opset_imports={"": OPSET})
    g, feeds, names = Builder(graph), {}, []
    for number, (op_type, (x, *settings), attributes, _) in enumerate(cases):
        assert x is not None and not isinstance(x, Fixed)
        feeds[f"{number}/x"] = x
        graph.inputs.append(new_value(x.dtype, x.shape, f"{number}/x"))
        fixed = [setting.data for setting in settings if isinstance(setting, Fixed)]
        for index, y in enumerate(g.multi(op_type, graph.inputs[-1], *fixed, **attributes)):
            graph.outputs.append(g.cast(y, I32) if dtype(y) == I64 else y)
            names.append(f"{number}/y{index}")
    finalize_names(graph, names)
    verify(graph)
    inputs, outputs = (
        [(v.name, dims(v), dtype(v)) for v in s] for s in (graph.inputs, graph.outputs)
    )
    lowered = Lowered(ir.Model(graph, ir_version=IR_VERSION), [], [], ())
    return planned(lowered, Signature.of_ports(inputs, outputs), Options(target=target)), feeds
