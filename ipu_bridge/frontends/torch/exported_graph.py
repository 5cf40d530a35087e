"""Take the graph from torch's exporter, and give its tensors the user's names."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

from ipu_bridge.base.dtypes import Array
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.standard import quiet_session_options
from ipu_bridge.frontends.onnx import reader
from ipu_bridge.frontends.torch.translations import comes_from

_LARGEST_IN_MEMORY = 2**28  # bytes of weights; larger ones go through a file, to save copies
_STRICT_LOOKUPS = ("aten.embedding", "aten.index_select")
_PREFIX = "module."  # the user's module is exported inside one of ours


def read_and_run(
    exported: Any, feeds: Mapping[str, Array], for_training: bool
) -> tuple[ir.Model, list[Array] | None]:
    """A model that shares nothing with torch, and its results if ONNX Runtime can run it."""
    separate_outputs(exported.model.graph)
    if for_training:
        _settle_dropout(exported.model.graph)
    weights = exported.model.graph.initializers.values()
    if sum(value.const_value.nbytes for value in weights) <= _LARGEST_IN_MEMORY:
        proto = exported.model_proto
        return reader.from_proto(proto), _run(proto.SerializeToString(), feeds)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        exported.save(path, external_data=True)
        results = _run(path, feeds)
        return reader.from_file(path), results


def separate_outputs(graph: ir.Graph) -> None:
    """An output that is an input, a weight or another output needs a name of its own."""
    for index, value in enumerate(list(graph.outputs)):
        if value.producer() is None or value in graph.outputs[:index]:
            own = ir.Value(name=f"{value.name}/{index}", type=value.type, shape=value.shape)
            graph.append(ir.node("Identity", [value], outputs=[own], name=own.name))
            graph.outputs[index] = own


def _settle_dropout(graph: ir.Graph) -> None:
    """Leave each Dropout only its ratio, which is zero where it is switched off.

    Training goes by the ratio alone. Without a mode, ONNX Runtime drops nothing, so its results
    can be compared.
    """
    for node in [n for n in graph.all_nodes() if n.op_type == "Dropout" and len(n.inputs) > 2]:
        mode = ir.convenience.get_const_tensor(node.inputs[2]) if node.inputs[2] else None
        if mode is None or not mode.numpy():
            zero = ir.node("Constant", [], {"value_float": 0.0})
            zero.outputs[0].name = f"{node.outputs[0].name}/ratio"
            node.prepend(zero)
            node.replace_input_with(1, zero.outputs[0])
        node.resize_inputs(2)


def _run(model: Path | bytes, feeds: Mapping[str, Array]) -> list[Array] | None:
    try:
        options = quiet_session_options(threads=0, optimize=False)
        options.add_session_config_entry("session.disable_prepacking", "1")  # it runs only once
        session = ort.InferenceSession(model, options, ["CPUExecutionProvider"])
        names = [spec.name for spec in session.get_inputs()]
        return session.run(None, dict(zip(names, feeds.values(), strict=True)))
    except Exception:  # a missing kernel, or a dtype that it lacks: they share no other base
        return None


def name_tensors(graph: ir.Graph, inputs: Sequence[str], module: Any) -> None:
    """Name the inputs, and the weights as the module does. A tied weight has its first name."""
    first_keys: dict[int, str] = {}
    weights: dict[str, ir.Value] = {}
    for key, tensor in itertools.chain(
        module.named_parameters(remove_duplicate=False),
        module.named_buffers(remove_duplicate=False),
    ):
        first = first_keys.setdefault(id(tensor), key)
        value = graph.initializers.get(_PREFIX + key)
        if value is None or first in inputs:
            continue
        if weights.setdefault(first, value) is not value:
            value.replace_all_uses_with(weights[first])
            del graph.initializers[_PREFIX + key]
    for value in weights.values():
        del graph.initializers[value.name or ""]
    _free_names(graph, {*inputs, *weights})
    for value, name in zip(graph.inputs, inputs, strict=True):
        value.name = name
    for name, value in weights.items():
        value.name = name
        graph.register_initializer(value)


def written_buffers(program: Any) -> list[str]:
    """The keys, in the user's module, of the buffers that an exported program updates."""
    return [key.removeprefix(_PREFIX) for key in program.graph_signature.buffers_to_mutate.values()]


def _free_names(graph: ir.Graph, names: Collection[str]) -> None:
    """A tensor that has one of the names, as torch calls a product `mul`, gives way."""
    others = [
        *graph.initializers.values(),
        *(v for node in graph.all_nodes() for v in node.outputs),
    ]
    taken = {*names, *(value.name for value in others)}
    for value in others:
        if value.name in names:
            numbered = (f"{value.name}_{number}" for number in itertools.count(1))
            value.name = next(name for name in numbered if name not in taken)
            taken.add(value.name)


def mark_strict_lookups(graph: ir.Graph) -> None:
    """ONNX's Gather counts a negative index from the end, where these operators raise an error."""
    for node in graph.all_nodes():
        if node.op_type == "Gather" and any(comes_from(node, name) for name in _STRICT_LOOKUPS):
            marks.REFUSES_NEGATIVES.set(node, True)


def mark_unordered_ties(graph: ir.Graph) -> None:
    """torch.topk may give equal elements in any order. A sort is exported as TopK too."""
    for node in graph.all_nodes():
        if node.op_type == "TopK" and comes_from(node, "aten.topk"):
            marks.ANY_ORDER_OF_TIES.set(node, True)
