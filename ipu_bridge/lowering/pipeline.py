"""The passes, in order."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from ipu_bridge.base.collector import collection_paused
from ipu_bridge.base.dtypes import Array, Dims
from ipu_bridge.base.options import Options
from ipu_bridge.dialect.layers import Layer
from ipu_bridge.dialect.operators import GRAPHCORE, IR_VERSION, OPSET
from ipu_bridge.dialect.verify import verify
from ipu_bridge.lowering.passes import fusion
from ipu_bridge.lowering.passes.cleanup import merge_duplicates, remove_dead_nodes
from ipu_bridge.lowering.passes.half import to_half
from ipu_bridge.lowering.passes.legalize import legalize
from ipu_bridge.lowering.passes.naming import finalize_names, locate_layers
from ipu_bridge.lowering.passes.narrow import narrow
from ipu_bridge.lowering.passes.repeats import shrink_repeated_constants
from ipu_bridge.lowering.passes.split_weights import serialize_large_weights
from ipu_bridge.lowering.specialize import Port, specialize
from ipu_bridge.lowering.training import Training, differentiable_forms

Pass = Callable[[ir.Graph], None]
_progress = logging.getLogger("ipu_bridge.progress")


@dataclass(frozen=True)
class Lowered:
    """The graph's inputs and outputs are, in order, the ports that are not empty."""

    model: ir.Model
    inputs: list[Port]
    outputs: list[Port]
    layers: tuple[Layer, ...]


@collection_paused()
def lower(
    source: ir.Model,
    shapes: Mapping[str, Dims],
    constants: Mapping[str, Array],
    options: Options,
    training: Training | None = None,
    largest_weight: int | None = None,
) -> Lowered:
    """`shapes` and `constants` together cover the source's inputs. The source is not changed.

    A matrix or table of more than `largest_weight` bytes is split into pieces.
    """
    # Fix shapes, fold constants, resolve control flow, and apply the operator rules.
    _progress.debug("fixing shapes and folding constants")
    graph, inputs, outputs, layers = specialize(source, shapes, constants, options, training)
    half = (
        [functools.partial(to_half, keep=options.keep_fp32)] if options.precision == "fp16" else []
    )
    passes: list[Pass] = [
        # Fusion counts uses, so the graph must be tidy.
        remove_dead_nodes,
        merge_duplicates,
        # Before any rounding, so that statistics are folded into weights in full precision.
        fusion.fuse_activations,
        fusion.fuse_layer_norm,
        fusion.fuse_linear,
        fusion.fold_into_weights,
        fusion.drop_no_ops,
        # Tied weights become one tensor, before a conversion could copy them apart.
        merge_duplicates,
        narrow,
        *half,
        # Last of the rewrites: only now is it known which dtype each operator meets.
        legalize,
        # After everything that reads or folds constants.
        shrink_repeated_constants,
        *(
            [functools.partial(serialize_large_weights, limit=largest_weight)]
            if largest_weight
            else []
        ),
        *([differentiable_forms] if training else []),
        remove_dead_nodes,
        merge_duplicates,
        functools.partial(finalize_names, outputs=[p.name for p in outputs if 0 not in p.shape]),
        verify,
    ]
    for step, run in enumerate(passes, 1):
        _progress.debug("pass %d of %d", step, len(passes))
        run(graph)
    graph.opset_imports[""] = OPSET
    if any(node.domain == GRAPHCORE for node in graph):
        graph.opset_imports[GRAPHCORE] = 1
    model = ir.Model(graph, ir_version=IR_VERSION, producer_name="ipu_bridge")
    return Lowered(model, inputs, outputs, locate_layers(graph, layers))
