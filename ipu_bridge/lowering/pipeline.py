"""The passes that lower a source model to the dialect, by name and in order."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from ipu_bridge.base.dtypes import Array, Dims
from ipu_bridge.base.options import WEIGHT_BITS, Options
from ipu_bridge.dialect.layers import Layer
from ipu_bridge.dialect.loops import with_bodies
from ipu_bridge.dialect.operators import GRAPHCORE, IR_VERSION, OPSET
from ipu_bridge.dialect.verify import verify
from ipu_bridge.dialect.verify_training import verify_training
from ipu_bridge.errors import CompileError, Error, InternalError
from ipu_bridge.lowering.dump import Dump
from ipu_bridge.lowering.invariants import check_invariants
from ipu_bridge.lowering.passes import fusion, savings, small_weights
from ipu_bridge.lowering.passes.accuracy import accurate_forms
from ipu_bridge.lowering.passes.cleanup import merge_duplicates, remove_dead_nodes
from ipu_bridge.lowering.passes.half import choose_precision
from ipu_bridge.lowering.passes.legalize import legalize
from ipu_bridge.lowering.passes.naming import finalize_names, locate_layers
from ipu_bridge.lowering.passes.narrow import narrow
from ipu_bridge.lowering.passes.repeats import shrink_repeated_constants
from ipu_bridge.lowering.passes.split_weights import split_large_weights
from ipu_bridge.lowering.passes.training import (
    avoid_wrong_gradients,
    complete_gradients,
    detach_steps,
    differentiable_forms,
)
from ipu_bridge.lowering.specialize import Port, specialize
from ipu_bridge.lowering.sweep import PRODUCER
from ipu_bridge.lowering.training import Training

_progress = logging.getLogger("ipu_bridge.progress")
_SPECIALIZE = "specialize"


@dataclass(frozen=True)
class Lowered:
    """A dialect model. Its graph's inputs and outputs are, in order, the non-empty ports."""

    model: ir.Model
    inputs: list[Port]
    outputs: list[Port]
    layers: tuple[Layer, ...]


@dataclass(frozen=True)
class Pass:
    """An edit of a dialect graph, in place. Errors, the log and a dump show its name."""

    name: str
    run: Callable[[ir.Graph], None]
    enabled: bool = True
    in_bodies: bool = True  # it is also run on the body of each loop, as on a graph of its own


def _passes(
    options: Options, training: Training | None, largest_weight: int | None, output_names: list[str]
) -> list[Pass]:
    """Every pass that follows `specialize`, in order."""
    to_half = functools.partial(
        choose_precision,
        halve=options.precision == "fp16",
        keep=options.keep_fp32,
        state=options.state,
        output_names=output_names,
    )
    split = functools.partial(split_large_weights, limit=largest_weight or 0)
    quantize = functools.partial(
        small_weights.quantize_weights,
        bits=WEIGHT_BITS.get(options.weights, 0),
        keep=options.keep_fp32,
        limit=largest_weight,
    )
    join = functools.partial(savings.join_sibling_products, split_at=options.split_at)
    rounds = options.weights in WEIGHT_BITS
    infers = training is None
    differentiated = training is not None and not training.evaluating
    return [
        # This reads marks that name values, so it comes before any value is replaced.
        Pass(
            "scale_before_integer_products",
            small_weights.scale_before_integer_products,
            enabled=options.precision == "fp16",
        ),
        # Fusion counts the uses of values, so dead and duplicate nodes go first.
        Pass("remove_dead_nodes", remove_dead_nodes),
        Pass("merge_duplicates", merge_duplicates),
        # Fusion precedes any rounding, so statistics are folded into weights in full precision.
        Pass("fuse_activations", fusion.fuse_activations),
        Pass("fuse_layer_norm", fusion.fuse_layer_norm),
        Pass("fuse_linear", fusion.fuse_linear),
        # The next pass would fold these scales too, but only in the graph for one position.
        Pass("fold_attention_scales", savings.fold_attention_scales, enabled=infers),
        Pass("fold_into_weights", fusion.fold_into_weights),
        Pass("drop_no_ops", fusion.drop_no_ops),
        Pass("simplify_views", savings.simplify_views, enabled=infers),
        Pass("shorten_rotations", savings.shorten_rotations, enabled=infers),
        Pass("multiply_by_reciprocals", savings.multiply_by_reciprocals, enabled=infers),
        # Tied weights become one tensor now, because a conversion would make two copies.
        Pass("merge_duplicates", merge_duplicates),
        Pass("narrow", narrow),
        # Only constants can be joined, and a layer that keeps its floats must stay apart.
        Pass("join_sibling_products", join, enabled=rounds and not options.keep_fp32),
        # Weights are rounded from their full precision, so every precision gets the same levels.
        Pass("quantize_weights", quantize, enabled=rounds, in_bodies=False),
        # Under "fp32" this only protects what the source itself has in half precision.
        Pass("to_half", to_half, in_bodies=False),
        Pass("drop_softmax_guards", savings.drop_softmax_guards, enabled=infers),
        Pass("choose_rms_norm_forms", savings.choose_rms_norm_forms, enabled=infers),
        Pass("join_sibling_products", join, enabled=infers),
        # The dtype that each operator meets is known only after narrow and to_half.
        Pass("legalize", legalize),
        # Which kernels lose accuracy depends on the dtypes that legalize has settled.
        Pass("accurate_forms", functools.partial(accurate_forms, training=training is not None)),
        # This hides constants behind an Expand, so it follows the passes that fold them.
        Pass("shrink_repeated_constants", shrink_repeated_constants),
        Pass("split_large_weights", split, enabled=bool(largest_weight), in_bodies=False),
        Pass("differentiable_forms", differentiable_forms, enabled=training is not None),
        # The rewrites above leave dead nodes and repeated casts behind.
        Pass("remove_dead_nodes", remove_dead_nodes),
        Pass("merge_duplicates", merge_duplicates),
        # These follow the last merge, which would undo them or make new cases for them.
        Pass("expand_in_pieces", small_weights.expand_in_pieces),
        Pass("avoid_wrong_gradients", avoid_wrong_gradients, enabled=differentiated),
        Pass("detach_steps", detach_steps, enabled=differentiated),
        Pass("complete_gradients", complete_gradients, enabled=differentiated),
        Pass(
            "finalize_names",
            functools.partial(finalize_names, outputs=output_names),
            in_bodies=False,
        ),
    ]


def lower(
    source: ir.Model,
    shapes: Mapping[str, Dims],
    constants: Mapping[str, Array],
    options: Options,
    training: Training | None = None,
    largest_weight: int | None = None,
    dump: Path | None = None,
) -> Lowered:
    """Lower `source`, which is not changed. `shapes` and `constants` together cover its inputs.

    A matrix or table of more than `largest_weight` bytes is split into pieces. With `dump`, the
    graph is written to that folder after each pass, and checked.
    """
    output_names: list[str] = []  # known once the graph is specialized
    passes = _passes(options, training, largest_weight, output_names)
    files = None if dump is None else Dump(dump, [_SPECIALIZE, *(p.name for p in passes)])

    def record(name: str) -> None:
        if files is not None:
            path = files.write(graph, name)
            check_invariants(graph, f"The pass {name} broke the graph, which is in {path}")

    def check_source() -> None:
        specialize(source, shapes, constants, options, training, strict=True)

    # Fix shapes, fold constants, resolve control flow, and apply the operator rules.
    _progress.debug("fixing shapes and folding constants")
    with _reporting_bugs(_SPECIALIZE, check_source):
        graph, inputs, outputs, layers = specialize(source, shapes, constants, options, training)
        record(_SPECIALIZE)
    output_names += [port.name for port in outputs if 0 not in port.shape]

    enabled = [step for step in passes if step.enabled]
    for number, step in enumerate(enabled, 1):
        _progress.debug("pass %d of %d: %s", number, len(enabled), step.name)
        with _reporting_bugs(step.name, check_source):
            for scope in list(with_bodies(graph)) if step.in_bodies else [graph]:
                step.run(scope)
            record(step.name)
    with _reporting_bugs("verify", check_source):
        _verify(graph)
        if training is not None and not training.evaluating:
            verify_training(graph)

    graph.opset_imports[""] = OPSET
    if any(node.domain == GRAPHCORE for scope in with_bodies(graph) for node in scope):
        graph.opset_imports[GRAPHCORE] = 1
    model = ir.Model(graph, ir_version=IR_VERSION, producer_name=PRODUCER)
    return Lowered(model, inputs, outputs, locate_layers(graph, layers))


def _verify(graph: ir.Graph) -> None:
    """A dtype that PopART lacks is the model's fault, but an inconsistent graph is ours."""
    try:
        verify(graph)
    except CompileError:
        check_invariants(graph, "A pass broke the graph; compile with --dump DIR to see which")
        raise


@contextlib.contextmanager
def _reporting_bugs(pass_name: str, check_source: Callable[[], None]) -> Iterator[None]:
    """Report a crash as our bug, unless `check_source` finds a malformed node and raises for it.

    A malformed node can get through its rule and upset only a later pass.
    """
    try:
        yield
    except InternalError:
        _blame_source(check_source)
        raise
    except (Error, MemoryError):
        raise
    except Exception as error:
        _blame_source(check_source)
        raise InternalError(f"The pass {pass_name} failed", error) from error


def _blame_source(check_source: Callable[[], None]) -> None:
    try:
        check_source()
    except CompileError as error:
        raise error from None
    except Exception:  # the same bug again, which the caller reports
        return
