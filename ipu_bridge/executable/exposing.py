"""A segment that also returns some of its inner values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import onnx_ir as ir

from ipu_bridge.dialect import marks
from ipu_bridge.executable.executable import Segment
from ipu_bridge.interface.signature import TensorSpec


def with_more_outputs(segment: Segment, extra: Mapping[ir.Value, TensorSpec]) -> Segment:
    """They follow its own. Nothing is copied, but for an IPU the result is another graph."""
    graph, streamed = segment.model.graph, segment.streamed_outputs
    view = ir.GraphView(
        graph.inputs,
        [*streamed, *extra, *graph.outputs[len(streamed) :]],
        nodes=graph,
        initializers=list(graph.initializers.values()),
        opset_imports=graph.opset_imports,
        name=graph.name,
    )
    model = ir.Model(cast(ir.Graph, view), ir_version=segment.model.ir_version)
    marks.WIDE_OPERATIONS.set(model.graph, marks.WIDE_OPERATIONS.get(graph) or [])
    specs = (*segment.ports.outputs, *extra.values())
    return replace(segment, model=model, ports=replace(segment.ports, outputs=specs))
