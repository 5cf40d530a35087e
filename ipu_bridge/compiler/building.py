"""Build an executable. Each function depends only on a source, a request and shapes."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from ipu_bridge.autodiff.recipe import Gradients, Recipe
from ipu_bridge.base.collector import rare_collections
from ipu_bridge.base.dtypes import Dims
from ipu_bridge.base.options import Options
from ipu_bridge.compiler import state
from ipu_bridge.compiler.batch_axes import with_batch_axes
from ipu_bridge.compiler.cuts import find_cuts
from ipu_bridge.compiler.host.fallback import with_host_segments
from ipu_bridge.compiler.prefixes import require_real_prefixes
from ipu_bridge.compiler.probing import output_shapes, specialized, with_constants
from ipu_bridge.compiler.remedies import Replan, with_remedies
from ipu_bridge.compiler.request import Request
from ipu_bridge.errors import CompileError, OptionError
from ipu_bridge.executable.constants import ConstantPool
from ipu_bridge.executable.executable import MAIN, Entry, Executable, Placement, Segment, Variant
from ipu_bridge.frontends.source import Source, declared_spec
from ipu_bridge.interface.convention import Convention
from ipu_bridge.interface.signature import Shapes, Signature, common_signature, what_it_takes
from ipu_bridge.lowering.pipeline import Lowered, lower
from ipu_bridge.lowering.specialize import chosen_outputs
from ipu_bridge.planner.kernels import nbytes
from ipu_bridge.planner.plan import Plan, finer_split, largest_weight
from ipu_bridge.planner.report import Report
from ipu_bridge.planner.report.text import stream_warning, warning
from ipu_bridge.planner.stages import TrainingLoad
from ipu_bridge.planner.streaming import choose_streaming

_MOST_RESPLITS = 3
_log = logging.getLogger("ipu_bridge")


def build(
    source: Source, request: Request, shapes: Shapes, pool: ConstantPool | None = None
) -> Executable:
    """Compile for these shapes at every bucket. Equal constants are shared through `pool`."""
    batching = request.batching
    every = batching.all_buckets(shapes)
    carried = state.state_shapes(source, request, batching.named(every[-1]))
    pool = pool or (ConstantPool() if len(every) > 1 else None)
    variants: list[Variant] = []
    for own in every:
        variant = build_variant(source, request, batching.named(own) | carried)
        if pool:
            for segment in variant.device_segments:
                pool.share(segment.model.graph)
        if not variants:  # the signature has the first one's names
            convention = _convention(source, request, batching.named(own) | carried, variant)
        variants.append(variant)
    if batching.dimensions:
        variants = _with_cuts(source, request, variants, carried)
    variants = advised([_with_choice(v, request) for v in variants], _replan(source), request)
    signature = common_signature([v.signature for v in variants], batching.inputs)
    signature = batching.with_free_buckets(signature, variants[0].cuts)
    entry = Entry(
        signature, replace(batching, inputs=signature.inputs), tuple(variants), convention
    )
    return Executable({MAIN: entry}, recorded(request), state.initial_values(request, carried))


def _convention(
    source: Source, request: Request, shapes: Mapping[str, Dims], variant: Variant
) -> Convention:
    if request.options.outputs or not source.convention.results:
        return Convention(source.convention.arguments)
    outputs = source.graph(with_constants(request, shapes)).graph.outputs
    kept = {spec.name for spec in variant.signature.outputs}
    convention = source.convention.with_outputs([value.name or "" for value in outputs], kept)
    if hidden := convention.hidden_keys(kept):
        _log.warning(
            "The keys %s of forward's result are also the names of other outputs, and in the dict "
            "from run() they mean those outputs. Index a call's result, or rename the keys.",
            hidden,
        )
    return convention


def uncompiled(source: Source, request: Request) -> Executable:
    """An executable without variants, for a source whose shapes only a call will settle."""
    graph = source.graph({}).graph
    feeding = state.feeding_outputs(graph, request).values()
    outputs = [v for v in chosen_outputs(graph, request.options.outputs) if v.name not in feeding]
    specs = list(map(declared_spec, outputs))
    if any(request.declared.get(spec.name, spec) != spec for spec in source.inputs):
        # An input's size was overridden, so those that the outputs declare may be wrong too.
        specs = [replace(spec, shape=spec.shape and (None,) * len(spec.shape)) for spec in specs]
    signature = Signature(request.batching.inputs, tuple(specs))
    return Executable({MAIN: Entry(signature, request.batching)}, recorded(request))


def largest_variant(source: Source, request: Request) -> Variant:
    """The variant for the largest bucket."""
    return _with_state(source, request, request.batching.named(request.batching.required_shapes()))


def largest_report(source: Source, request: Request) -> Report:
    """The estimates for the largest bucket, whether or not its rows could be split."""
    shapes = request.batching.named(request.batching.required_shapes())
    request = request.with_options(batch_size=None)
    report = _with_choice(_with_state(source, request, shapes), request).report
    return with_remedies(report, _replan(source), request, shapes)


def _with_state(source: Source, request: Request, shapes: Mapping[str, Dims]) -> Variant:
    return build_variant(source, request, {**shapes, **state.state_shapes(source, request, shapes)})


def _replan(source: Source) -> Replan:
    return lambda request, shapes, _: _with_state(source, request, shapes).report


def _with_choice(variant: Variant, request: Request) -> Variant:
    return replace(variant, report=replace(variant.report, chosen=request.chosen))


def recorded(request: Request) -> dict[str, object]:
    """The options as JSON can hold them."""
    options = dataclasses.asdict(request.options)
    del options["named"]
    return options | {"buckets": {str(key): sizes for key, sizes in options["buckets"].items()}}


@rare_collections()
def build_variant(source: Source, request: Request, shapes: Mapping[str, Dims]) -> Variant:
    """Compile one shape. `shapes` has the state's too.

    Weights that keep the model from fitting are split into ever smaller pieces, while that helps.
    """
    limit = largest_weight(request.options)
    variant = _with_weights_up_to(limit, source, request, shapes)
    for _ in range(_MOST_RESPLITS):
        if not (limit := finer_split(variant.report, limit)):
            break
        finer = _with_weights_up_to(limit, source, request, shapes)
        if finer.report.peak_tile_bytes >= variant.report.peak_tile_bytes:
            break
        variant = finer
    return variant


def _with_weights_up_to(
    limit: int | None, source: Source, request: Request, shapes: Mapping[str, Dims]
) -> Variant:
    model = source.graph(with_constants(request, shapes))
    feeding = state.feeding_outputs(model.graph, request)
    options = state.with_state_outputs(request.options, model.graph, feeding)
    request = replace(request, options=options, dump=dump_folder(request, shapes))
    try:
        lowered = lower(model, shapes, request.constants, options, None, limit, request.dump)
    except CompileError as refusal:
        if not options.host_fallback:
            raise
        return with_host_segments(model, shapes, request, feeding, refusal, build_variant)
    if request.row_buckets:
        raise OptionError(
            f"buckets: nothing in the model has a size that depends on the data, and not all of "
            f"{list(options.buckets)} are free in its inputs. {what_it_takes(source.inputs)}"
        )
    graph, ports = lowered.model.graph, Signature.of_ports(lowered.inputs, lowered.outputs)
    if feeding:
        ports = state.make_resident(graph, ports, feeding)
    elif options.batch_size:
        outputs = with_batch_axes(source, request, shapes, graph, ports.outputs)
        ports = replace(ports, outputs=outputs)
    return planned(lowered, ports, options, tuple(feeding))


def planned(
    lowered: Lowered,
    ports: Signature,
    options: Options,
    carried: tuple[str, ...] = (),
    gradients: Gradients | None = None,
) -> Variant:
    """Place a lowered graph on the IPUs, and make it a variant."""
    logging.getLogger("ipu_bridge.progress").debug("planning")
    graph, backward, load = lowered.model.graph, None, None
    if gradients:
        backward, load = gradients.backward, _training_load(gradients)
    resident: dict[ir.Value, ir.Value] = {}
    if carried:
        resident.update(
            zip(graph.inputs[-len(carried) :], graph.outputs[-len(carried) :], strict=True)
        )
    plan = Plan(graph, options, backward, load, resident)
    plan.place()
    report, buffering_depth, fast_streams = choose_streaming(
        graph, resident, options, plan.report()
    )
    placement = Placement(
        options.target,
        report.num_ipus,
        options.replicas,
        options.batches_per_step,
        report.pipelined,
        options.partials,
        report.io_tiles,
        buffering_depth,
        fast_streams,
    )
    segment = Segment(lowered.model, ports, placement, carried, gradients)
    return Variant(ports, (segment,), report, lowered.layers)


def _training_load(gradients: Gradients) -> TrainingLoad:
    recipe = gradients.recipe
    return TrainingLoad(
        recipe.optimizer.moments,
        recipe.accumulation,
        recipe.recompute,
        state_on_chip=not recipe.offload_optimizer_state,
        takes_norms=recipe.optimizer.kind == "lamb",
        returned_bytes=sum(nbytes(gradients.by_weight[name]) for name in recipe.kept_gradients),
    )


def advised(
    variants: Sequence[Variant], replan: Replan, request: Request, recipe: Recipe | None = None
) -> list[Variant]:
    """Warn if the fullest variant does not fit, and give its report what was tried."""
    if too_large := [variant.report for variant in variants if variant.report.large_streams]:
        _log.warning("%s", stream_warning(too_large[-1]))
    fullest = max(reversed(variants), key=lambda variant: variant.report.peak_tile_bytes)
    if fullest.report.fits:
        return list(variants)
    shapes = dict(zip(request.declared, fullest.signature.input_shapes, strict=False))
    report = with_remedies(fullest.report, replan, request, shapes, recipe)
    _log.warning("%s", warning(report))
    return [replace(v, report=report) if v is fullest else v for v in variants]


def dump_folder(request: Request, shapes: Mapping[str, Dims]) -> Path | None:
    """Where there may be several shapes, each has a folder of its own, named after them."""
    if request.dump is None or all(spec.is_static for spec in request.batching.inputs):
        return request.dump
    return request.dump / "_".join("x".join(map(str, shape)) for shape in shapes.values())[:200]


def _with_cuts(
    source: Source, request: Request, variants: Sequence[Variant], carried: Mapping[str, Dims]
) -> list[Variant]:
    batching, signature = request.batching, variants[-1].signature
    names = tuple(spec.name for spec in signature.outputs)
    # Without names, a live model can answer by running, which is quicker than a capture.
    by_name = names if request.options.outputs or carried else ()

    def probe(shapes: Shapes) -> list[Dims] | None:
        return output_shapes(source, request, {**batching.named(shapes), **carried}, by_name)

    known = {v.signature.input_shapes: v.signature.output_shapes for v in variants}
    if source.example_shapes and probe(signature.input_shapes) != list(signature.output_shapes):
        by_name = names  # the capture has other outputs than the run
    cuts = find_cuts(batching, names, known, probe) if names else ()
    variants = [replace(variant, cuts=cuts) for variant in variants]

    def graph_for(shapes: Shapes, output: str) -> ir.Graph | None:
        return specialized(source, request, {**batching.named(shapes), **carried}, (output,))

    for variant in variants:
        require_real_prefixes(request, variant, graph_for)
    return variants
