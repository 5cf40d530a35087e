"""Find a source's output shapes, or its graph for other shapes, without compiling it."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from ipu_bridge.base.dtypes import Dims
from ipu_bridge.base.options import Options
from ipu_bridge.compiler.request import Request
from ipu_bridge.errors import CompileError
from ipu_bridge.frontends.source import Source
from ipu_bridge.lowering.specialize import specialize


def with_constants(request: Request, shapes: Mapping[str, Dims]) -> dict[str, Dims]:
    """The shapes of all of the source's inputs."""
    return {**shapes, **{name: data.shape for name, data in request.constants.items()}}


def output_shapes(
    source: Source, request: Request, shapes: Mapping[str, Dims], outputs: tuple[str, ...] = ()
) -> list[Dims] | None:
    """The shapes of `outputs`, or of the source's own; None if it cannot take these inputs."""
    every = with_constants(request, shapes)
    try:
        if not outputs and (found := source.output_shapes(every)) is not None:
            return found
        options = Options(outputs=outputs)
        ports = specialize(source.graph(every), shapes, request.constants, options, None)[2]
    except CompileError:
        return None
    return [port.shape for port in ports]


def specialized(
    source: Source, request: Request, shapes: Mapping[str, Dims], outputs: tuple[str, ...] = ()
) -> ir.Graph | None:
    """The source in dialect operators, before any pass; None if it cannot take these inputs."""
    try:
        model, options = source.graph(with_constants(request, shapes)), Options(outputs=outputs)
        return specialize(model, shapes, request.constants, options, None)[0]
    except CompileError:
        return None
