"""Decide whether the host can help a model that the device refuses."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from ipu_bridge.base.dtypes import Dims
from ipu_bridge.compiler.host.analysis import analyse
from ipu_bridge.compiler.host.segments import BuildVariant, Segmenter
from ipu_bridge.compiler.host.stages import Division
from ipu_bridge.compiler.request import Request
from ipu_bridge.dialect.marks import Origin
from ipu_bridge.errors import CompileError, Problem, Refusal
from ipu_bridge.executable.executable import Variant
from ipu_bridge.lowering.specialize import check_keep_fp32

_MAX_ATTEMPTS = 4


def with_host_segments(
    model: ir.Model,
    shapes: Mapping[str, Dims],
    request: Request,
    feeding: Mapping[str, str],
    refusal: CompileError,
    build: BuildVariant,
) -> Variant:
    """`refusal` is why the device cannot run it all. It is raised if the host cannot help."""
    try:
        analysis = analyse(model, shapes, request.constants, request.options.outputs)
        if analysis is None:
            raise refusal
        _require_plain_calls(request)
        check_keep_fp32(request.options.keep_fp32, analysis.survey.seen)
        refused = {node: _reason(problem) for node, problem in analysis.survey.refused.items()}
        # The passes that follow the rules can refuse a node too, such as for its dtype.
        for _ in range(_MAX_ATTEMPTS):
            try:
                return Segmenter(analysis, request, feeding, build).variant(
                    Division(analysis, refused)
                )
            except CompileError as error:
                more = {
                    node: problem.cause
                    for problem in error.problems
                    for node in analysis.survey.by_origin.get(
                        Origin(problem.node, problem.op_type), ()
                    )
                }
                if more.keys() <= refused.keys():
                    raise
                refused |= more
    except Refusal as reason:
        note = f"It cannot run on the host either: {reason.cause}. {reason.way_out}"
        first, *others = refusal.problems
        first = replace(first, way_out=f"{note.strip()} {first.way_out}".strip())
        raise CompileError([first, *others]) from None
    raise refusal


def _reason(problem: Problem) -> str:
    if problem.needs_constant:
        names = list(problem.needs_constant)
        return f"{problem.cause}; if {names} never change, give constant_inputs="
    return problem.cause


def _require_plain_calls(request: Request) -> None:
    """The host's operators would see rows and elements that the caller never gave."""
    if request.options.batch_size:
        raise Refusal("batch_size would split and pad its rows", "Give input_shapes instead.")
    if request.batching.dimensions:
        raise Refusal("it would see the padding of buckets", "Compile without buckets.")
