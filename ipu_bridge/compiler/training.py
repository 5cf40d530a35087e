"""Build the entries that train and evaluate a source."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import onnx_ir as ir

from ipu_bridge.autodiff.backward import differentiate
from ipu_bridge.autodiff.recipe import Gradients, Recipe
from ipu_bridge.base.collector import rare_collections
from ipu_bridge.base.dtypes import F32, Dims
from ipu_bridge.compiler import state
from ipu_bridge.compiler.building import advised, dump_folder, planned, recorded
from ipu_bridge.compiler.cuts import find_cuts
from ipu_bridge.compiler.probing import output_shapes, with_constants
from ipu_bridge.compiler.request import Request
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.rewrite import problem
from ipu_bridge.dialect.values import dims, new_value
from ipu_bridge.errors import CompileError, OptionError
from ipu_bridge.executable.constants import ConstantPool
from ipu_bridge.executable.executable import (
    EVALUATE,
    TRAIN,
    Entry,
    Executable,
    Variant,
    buffer_variable,
)
from ipu_bridge.frontends.source import Source
from ipu_bridge.interface.buckets import Cut
from ipu_bridge.interface.signature import Shapes, Signature
from ipu_bridge.lowering.pipeline import lower
from ipu_bridge.lowering.training import Training
from ipu_bridge.planner.report import Report


def training_entries(request: Request, recipe: Recipe) -> dict[str, Entry]:
    """Entries without variants. They take any shapes that the source allows."""
    inputs = tuple(
        replace(spec, shape=(None,) * len(fixed.shape))
        if spec.shape is None and fixed.shape is not None
        else spec
        for spec, fixed in zip(request.declared.values(), request.batching.inputs, strict=True)
    )
    counts = {TRAIN: recipe.accumulation * request.options.micro_batches, EVALUATE: 1}
    return {
        name: Entry(
            Signature(inputs, ()), replace(request.batching, inputs=inputs, micro_batches=n)
        )
        for name, n in counts.items()
    }


def build_training(
    source: Source,
    request: Request,
    recipe: Recipe,
    trained: Collection[str],
    pool: ConstantPool,
    entry: str,
    shapes: Shapes,
) -> Executable:
    """One entry, for these shapes at every bucket. The tensors `trained` are variables.

    A variant's signature has the model's inputs. Its segment also takes those of the loss.
    """
    batching, variants = request.batching, []
    cuts = _cuts(source, request, shapes, recipe.keeps_outputs and entry == TRAIN)
    padded_axes = tuple(cut.axis for cut in cuts if cut.output == 0)
    recipe = replace(recipe, loss=replace(recipe.loss, padded_axes=padded_axes))
    for own in batching.all_buckets(shapes):
        variant = _variant(source, request, recipe, trained, entry, batching.named(own))
        pool.share(variant.device_segments[0].model.graph)
        signature = replace(variant.signature, inputs=variant.signature.inputs[: len(own)])
        variants.append(replace(variant, signature=signature, cuts=cuts))

    def replan(request: Request, shapes: Mapping[str, Dims], changed: Recipe | None) -> Report:
        return _variant(source, request, changed or recipe, trained, entry, shapes).report

    variants = advised(variants, replan, request, recipe)
    built = replace(training_entries(request, recipe)[entry], variants=tuple(variants))
    return Executable({entry: built}, recorded(request))


@rare_collections()
def _variant(
    source: Source,
    request: Request,
    recipe: Recipe,
    trained: Collection[str],
    entry: str,
    shapes: Mapping[str, Dims],
) -> Variant:
    trains, dump = entry == TRAIN, dump_folder(request, shapes)
    shapes = {**shapes, **{name: carried.initial.shape for name, carried in source.state.items()}}
    model = source.graph(with_constants(request, shapes), trains)
    feeding = state.feeding_outputs(model.graph, request)
    options = state.with_state_outputs(request.options, model.graph, feeding)
    how = Training(trained, recipe.loss, not trains, keeps_outputs=trains and recipe.keeps_outputs)
    lowered = lower(model, shapes, request.constants, options, how, None, dump if trains else None)
    ports = Signature.of_ports(lowered.inputs, lowered.outputs)
    graph, carried = lowered.model.graph, tuple(map(buffer_variable, feeding))
    if carried:
        ports = state.make_resident(graph, ports, feeding)
    if not trains:
        return planned(lowered, ports, replace(options, replicas=1, batches_per_step=1), carried)
    variant = planned(lowered, ports, options, carried, _gradients(graph, recipe))
    if variant.report.pipelined:
        _require_one_stage_each(variant.device_segments[0].trained)
    return variant


def _gradients(graph: ir.Graph, recipe: Recipe) -> Gradients:
    loss = graph.outputs[0]
    variables = {v: name for v in graph.initializers.values() if (name := marks.TRAINABLE.get(v))}
    seed = new_value(F32, dims(loss), "loss scale")
    backward = differentiate(graph, {loss: seed}, list(variables))
    if not backward.gradients:
        raise OptionError("No weight gets a gradient: the loss does not depend smoothly on any.")
    by_weight = {variables[value]: gradient for value, gradient in backward.gradients.items()}
    if idle := [name for name in recipe.kept_gradients if name not in by_weight]:
        raise OptionError(
            f"keep_gradients: {idle[0]!r} is not a weight that gets a gradient. Those begin "
            f"{list(by_weight)[:8]}."
        )
    return Gradients(recipe, seed, backward, by_weight)


def _cuts(source: Source, request: Request, shapes: Shapes, of_all: bool) -> tuple[Cut, ...]:
    """Those of the first output, which the loss is taken of, or else `of_all` the outputs."""
    batching, count = request.batching, None if of_all else 1

    def probe(own: Shapes) -> list[Dims] | None:
        named = request.options.outputs[:count]
        found = output_shapes(source, request, batching.named(own), named)
        if found and not named:
            found = found[: len(found) - len(source.state)]
        return found and found[:count]

    if not batching.dimensions:
        return ()
    known = {own: found for own in batching.all_buckets(shapes) if (found := probe(own))}
    if len(known) < len(batching.all_buckets(shapes)):
        return ()  # lowering that bucket will say why the model cannot take it
    others = range(1, len(next(iter(known.values()))))
    return find_cuts(batching, ["the first output", *(f"output {i}" for i in others)], known, probe)


def _require_one_stage_each(variables: Mapping[str, ir.Value]) -> None:
    for name, value in variables.items():
        readers = [node for node in value.consumers() if "__pipeline_stage" in node.attributes]
        if len({node.attributes["__pipeline_stage"].value for node in readers}) > 1:
            cause = f"it shares the weight {name!r} with another IPU, which a pipeline cannot"
            way_out = "Freeze it, keep its layers together with split_at, or set pipelining=False."
            raise CompileError([problem(readers[-1], cause, way_out)])
