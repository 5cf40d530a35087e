"""Compile a model as segments for the device and for the host."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from ipu_bridge.base.dtypes import Dims
from ipu_bridge.base.options import Options
from ipu_bridge.compiler.host.analysis import Analysis, analyse
from ipu_bridge.compiler.host.graphs import for_onnx_runtime, opened, part_of
from ipu_bridge.compiler.host.stages import Division, Stage
from ipu_bridge.compiler.request import Request
from ipu_bridge.dialect.marks import Origin
from ipu_bridge.dialect.values import origins
from ipu_bridge.errors import CompileError, Problem, Refusal
from ipu_bridge.executable.executable import HostSegment, Segment, Variant
from ipu_bridge.frontends.source import declared_spec
from ipu_bridge.interface.signature import Signature, TensorSpec
from ipu_bridge.lowering.specialize import check_keep_fp32
from ipu_bridge.planner.report import HostLayer
from ipu_bridge.planner.report.combining import combined

# Lowers and plans a model for the device alone. The dict has its state's inputs and outputs.
OnDevice = Callable[[ir.Model, Mapping[str, Dims], Request, Mapping[str, str]], Variant]
_MAX_ATTEMPTS = 4


def with_host_segments(
    model: ir.Model,
    shapes: Mapping[str, Dims],
    request: Request,
    feeding: Mapping[str, str],
    refusal: CompileError,
    on_device: OnDevice,
) -> Variant:
    """`refusal` is why the device cannot run it all. It is raised if the host cannot help."""
    try:
        analysis = analyse(model, shapes, request.constants, request.options.outputs)
        if analysis is None:
            raise refusal
        check_keep_fp32(request.options.keep_fp32, analysis.survey.seen)
        refused = {node: _reason(problem) for node, problem in analysis.survey.refused.items()}
        # The passes that follow the rules can refuse a node too, such as for its dtype.
        for _ in range(_MAX_ATTEMPTS):
            try:
                return _segmented(
                    analysis, Division(analysis, refused), request, feeding, on_device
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
        return f"{problem.cause}; constant_inputs= for {list(problem.needs_constant)} would fix it"
    return problem.cause


def _segmented(
    analysis: Analysis,
    division: Division,
    request: Request,
    feeding: Mapping[str, str],
    on_device: OnDevice,
) -> Variant:
    _require_plain_calls(request)
    stages, segments, variants = division.stages(), list[Segment | HostSegment](), []
    multiplying = analysis.survey.multiplying
    main = max(stages, key=lambda s: (not s.on_host, len(multiplying.intersection(s.nodes))))
    for number, stage in enumerate(stages):
        part = part_of(analysis.model, stage.nodes, stage.outputs)
        if stage.on_host:
            segments.append(_host_segment(part, request.options))
            continue
        own = _request_for(stage, analysis, request, number, is_main=stage is main)
        shapes = {
            v.name or "": tuple(v.shape.numpy()) for v in part.graph.inputs if v.shape is not None
        }
        carried = {
            n: y for n, y in feeding.items() if y in {v.name for v in stage.outputs} and n in shapes
        }
        variants.append(on_device(part, shapes, own, carried))
        segments += variants[-1].segments
    state = {*feeding, *feeding.values()}
    if any(spec.name in state for s in segments for spec in (*s.ports.inputs, *s.ports.outputs)):
        raise Refusal("a state must stay within one segment on the device", "Leave out state=.")
    if not variants:  # an empty graph stands for the device in the report
        variants.append(
            on_device(part_of(analysis.model, (), []), {}, replace(request, dump=None), {})
        )
    inputs = [
        v for v in analysis.model.graph.inputs if v.name not in {*request.constants, *feeding}
    ]
    outputs = [value for value in analysis.outputs if value.name not in feeding.values()]
    signature = Signature(tuple(map(_spec, inputs)), tuple(map(_spec, outputs)))
    host = {
        HostLayer(*origins(node)[0], division.on_host[node]): None
        for node in analysis.nodes
        if node in division.on_host
    }
    report = combined([variant.report for variant in variants], tuple(host))
    layers = tuple(layer for variant in variants for layer in variant.layers)
    return Variant(signature, tuple(segments), report, layers)


def _require_plain_calls(request: Request) -> None:
    """The host's operators would see rows and elements that the caller never gave."""
    if request.options.batch_size:
        raise Refusal("batch_size would split and pad its rows", "Give input_shapes instead.")
    if request.batching.dimensions:
        raise Refusal("it would see the padding of buckets", "Compile without buckets.")


def _request_for(
    stage: Stage, analysis: Analysis, request: Request, number: int, is_main: bool
) -> Request:
    options, nodes = request.options, set(stage.nodes)
    elsewhere, here = set[str](), set[str]()
    for origin, holders in analysis.survey.by_origin.items():
        (elsewhere if nodes.isdisjoint(holders) else here).update(origin)
    kept = tuple(name for name in options.keep_fp32 if name in here or name not in elsewhere)
    split_at = options.split_at if is_main else ()
    own = request.with_options(outputs=(), keep_fp32=kept, split_at=split_at)
    return replace(own, constants={}, dump=request.dump and request.dump / f"segment{number}")


def _host_segment(part: ir.Model, options: Options) -> HostSegment:
    ports = Signature(
        *(tuple(map(_spec, side)) for side in (part.graph.inputs, part.graph.outputs))
    )
    varying: Sequence[TensorSpec] = [s for s in (*ports.inputs, *ports.outputs) if not s.is_static]
    if varying and options.micro_batches > 1:
        raise Refusal(
            f"the shape of {varying[0].name!r} is not static, so micro-batches cannot be joined",
            "Leave out batches_per_step and replicas.",
        )
    proto = for_onnx_runtime(part)
    opened(proto)
    return HostSegment(ir.serde.deserialize_model(proto), ports, options.micro_batches)


def _spec(value: ir.Value) -> TensorSpec:
    """What is no tensor, such as a sequence, has neither a shape nor a dtype."""
    if isinstance(value.type, ir.TensorType):
        return declared_spec(value)
    return TensorSpec(value.name or "", None, None)
