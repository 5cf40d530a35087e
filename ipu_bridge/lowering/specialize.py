"""Give the source's inputs their shapes or values, choose its outputs, and run the sweep."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx import defs

from ipu_bridge.base.dtypes import (
    BF16,
    F32,
    Array,
    Dims,
    DType,
)
from ipu_bridge.base.options import Options
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.layers import Layer
from ipu_bridge.dialect.marks import Origin
from ipu_bridge.dialect.operators import OPERATORS
from ipu_bridge.dialect.values import dims, dtype, new_value, source_names
from ipu_bridge.errors import OptionError
from ipu_bridge.frontends.source import host_dtype
from ipu_bridge.lowering.registry import Item
from ipu_bridge.lowering.sweep import Sweep
from ipu_bridge.lowering.training import KEPT_PREFIX, Training


class Port(NamedTuple):
    """An input or output as the host sees it: with the source's name and dtype."""

    name: str
    shape: Dims
    dtype: DType


def specialize(
    source: ir.Model,
    shapes: Mapping[str, Dims],
    constants: Mapping[str, Array],
    options: Options,
    training: Training | None,
    *,
    strict: bool = False,
) -> tuple[ir.Graph, list[Port], list[Port], list[Layer]]:
    """The source in dialect operators, with its input ports, output ports and layers.

    With `strict`, every node is validated before its rule runs, which is slow.
    """
    graph = ir.Graph([], [], nodes=[], name=source.graph.name or "graph")
    sweep = Sweep(source, graph, strict)
    sweep.training, sweep.has_buckets = training, bool(options.buckets)
    bound, inputs = {}, []
    for declared in source.graph.inputs:
        name, element = declared.name or "", host_dtype(declared, "input")
        carried = F32 if element == BF16 else element
        if name in constants:
            bound[declared] = sweep.const(constants[name], carried)
            continue
        inputs.append(Port(name, shapes[name], element))
        if 0 in shapes[name]:
            bound[declared] = sweep.const(np.empty(shapes[name], carried))
        else:
            bound[declared] = value = new_value(carried, shapes[name], name)
            source_names(value).append(name)
            graph.inputs.append(value)

    wanted = chosen_outputs(source.graph, options.outputs)
    items, outputs = sweep.run(bound, wanted), []
    if training and training.objective:
        own_inputs, g = len(graph.inputs), Builder(graph, [Origin("loss", "Loss")])
        loss = training.objective(g, list(map(_as_output, wanted, items)))
        inputs += [Port(v.name or "", dims(v), dtype(v)) for v in graph.inputs[own_inputs:]]
        beside = _beside_loss(wanted, items, options.state.values(), training.keeps_outputs)
        wanted, items = [ir.Value(name="loss"), *beside], [loss, *beside.values()]
        marks.ENDS_IN_LOSS.set(graph, True)
    for declared, item in zip(wanted, items, strict=True):
        value = _as_output(declared, item)
        element = BF16 if declared.dtype == ir.DataType.BFLOAT16 else dtype(value)
        outputs.append(Port(declared.name or "", dims(value), element))
        if declared.name and declared.name not in source_names(value):
            source_names(value).append(declared.name)
        if 0 not in dims(value):
            graph.outputs.append(value)
    check_keep_fp32(options.keep_fp32, sweep.seen)
    return graph, inputs, outputs, sweep.layers


def chosen_outputs(graph: ir.Graph, names: Collection[str]) -> list[ir.Value]:
    """The named tensors, or the graph's own outputs if none is named."""
    if not names:
        return list(graph.outputs)
    produced = (value for node in graph for value in node.outputs)
    known = {v.name: v for v in (*graph.inputs, *graph.initializers.values(), *produced) if v.name}
    for name in names:
        if name not in known:
            raise OptionError(
                f"outputs: the model has no tensor {name!r}.{_suggestion(name, known)}"
            )
    return [known[name] for name in dict.fromkeys(names)]


def _beside_loss(
    wanted: Sequence[ir.Value], items: Sequence[Item], updates: Collection[object], keeps: bool
) -> dict[ir.Value, Item]:
    """The outputs that follow the loss. A kept one has a prefix, since it may be called "loss"."""
    found = {}
    for declared, item in zip(wanted, items, strict=True):
        if declared.name in updates:
            found[declared] = item
        elif keeps:
            found[ir.Value(name=f"{KEPT_PREFIX}{declared.name}", type=declared.type)] = item
    return found


def _as_output(declared: ir.Value, item: Item) -> ir.Value:
    """Refuse an output that is not a tensor, or whose dtype cannot leave the device."""
    tensor = item if isinstance(item, ir.Value) else ir.Value()
    host_dtype(ir.Value(name=declared.name, type=tensor.type), "output")
    return tensor


def check_keep_fp32(kept: Iterable[str], seen: Collection[Origin]) -> None:
    """Refuse an unknown name in `keep_fp32`, which would silently leave its node in fp16."""
    known = {part for origin in seen for part in origin}
    for name in kept:
        if name not in known and name not in OPERATORS and not defs.has(name):
            cause = f"{name!r} is neither a node of the model nor an operator type"
            raise OptionError(f"keep_fp32: {cause}.{_suggestion(name, known)}")


def _suggestion(name: str, known: Iterable[str]) -> str:
    matches = difflib.get_close_matches(name, list(known), n=3)
    return f" The closest: {', '.join(map(repr, matches))}." if matches else ""
