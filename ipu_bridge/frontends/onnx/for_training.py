"""Undo what exporters do to an ONNX file that is harmless in inference, but not in training."""

from __future__ import annotations

import logging
import re
from collections.abc import Hashable

import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from ipu_bridge.dialect import marks
from ipu_bridge.dialect.names import UniqueNames
from ipu_bridge.dialect.values import new_constant

_STATISTICS = {3: "running_mean", 4: "running_var"}  # by their place among the operands
# In the note where torch's exporter lists the module's tensors, those that only folding removes.
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDABLE = re.compile(r"(?:PARAMETER|BUFFER) target='([^']*(?:bias|running_var))'")
_FOLDED_CONVOLUTION = "onnx::Conv_"  # how the older exporter names a weight that it has computed
_log = logging.getLogger("ipu_bridge")


def prepare_for_training(model: ir.Model) -> list[str]:
    """Change the model in place, and return the statistics that the file holds still."""
    graph = model.graph
    if not any(map(_is_float, graph.initializers.values())):
        # Some exporters write weights as Constant nodes.
        LiftConstantsToInitializersPass(size_limit=1)(model)
    if model.producer_name == "pytorch":
        _warn_of_folding(graph)
        _separate_equal_weights(graph)
    _to_inference_mode(graph)
    norms = [node for node in graph.all_nodes() if node.op_type == "BatchNormalization"]
    _separate_statistics(graph, norms)
    resting = [node for node in norms if marks.BATCH_STATISTICS.get(node) is False]
    return [v.name or "" for node in resting for v in node.inputs[3:] if v and v.is_initializer()]


def _is_float(value: ir.Value | None) -> bool:
    tensor = value.const_value if value else None
    return tensor is not None and tensor.dtype.is_floating_point()


def _warn_of_folding(graph: ir.Graph) -> None:
    listed = _FOLDABLE.findall(graph.metadata_props.get(_SIGNATURE, ""))
    lost = [name for name in listed if name not in graph.initializers]
    computed = [name for name in graph.initializers if name.startswith(_FOLDED_CONVOLUTION)]
    if lost or computed:
        _log.warning(
            "This file may train as another model than the torch module: it %s. torch's exporter "
            "folds BatchNorm into the layer before it, and drops biases that are zero. Give "
            "Trainer the module itself, or export with dynamo=True and optimize=False.",
            f"lacks {lost[:8]}" if lost else f"has the folded weights {computed[:8]}",
        )


def _separate_equal_weights(graph: ir.Graph) -> None:
    """torch stores equal weights once. Its older exporter leaves an Identity for each other one."""
    for node in [node for node in graph if node.op_type == "Identity"]:
        (kept,), (copy,) = node.inputs, node.outputs
        if kept and kept.is_initializer() and _is_float(kept) and not copy.is_graph_output():
            tensor = ir.Tensor(kept.const_value.numpy(), name=copy.name)  # type: ignore[union-attr]
            own = ir.Value(name=copy.name, type=kept.type, shape=kept.shape, const_value=tensor)
            copy.replace_all_uses_with(own)
            graph.remove(node, safe=True)
            graph.register_initializer(own)
    shared = [
        name
        for name, value in graph.initializers.items()
        if _is_float(value) and len(value.shape or ()) == 1 and len(value.uses()) > 1
    ]
    if shared:
        _log.warning(
            "Several layers use each of %s, which train as one weight. torch merges weights that "
            "happen to be equal; if these are such, export with optimize=False.",
            shared[:8],
        )


def _to_inference_mode(graph: ir.Graph) -> None:
    """The trained model is for inference, so a BatchNorm's mode in training becomes a mark.

    If none trains, the file was exported for inference and does not say which should.
    """
    modes = {}
    for node in list(graph.all_nodes()):
        if node.op_type == "Dropout" and len(node.inputs) > 2:
            node.resize_inputs(2)
        elif node.op_type == "BatchNormalization":
            extra = node.outputs[1:]
            modes[node] = any([node.attributes.get_int("training_mode"), *(v.name for v in extra)])
            if modes[node] and not any(v.uses() or v.is_graph_output() for v in extra):
                node.attributes.pop("training_mode", None)
                node.resize_outputs(1)
    if any(modes.values()):
        for node, trains in modes.items():
            marks.BATCH_STATISTICS.set(node, trains)


def _separate_statistics(graph: ir.Graph, norms: list[ir.Node]) -> None:
    """Give each layer initializers of its own for its running statistics.

    Exporters store equal tensors once, such as a new layer's mean and bias. Nodes with all the
    same parameters are one layer that is called several times, so they go on sharing.
    """
    layers: dict[Hashable, list[ir.Node]] = {}
    for node in norms:
        if len(node.inputs) == 5:  # the lowering reports any other as malformed
            layers.setdefault((marks.BATCH_STATISTICS.get(node), *node.inputs[1:]), []).append(node)
    fresh_name = UniqueNames()
    results = (value for node in graph.all_nodes() for value in node.outputs)
    for name in {value.name for value in (*graph.inputs, *graph.initializers.values(), *results)}:
        fresh_name(name or "")
    for nodes in reversed(layers.values()):  # so that the first reader keeps the original
        for index, role in _STATISTICS.items():
            value = nodes[0].inputs[index]
            if value is None or (tensor := ir.convenience.get_const_tensor(value)) is None:
                continue
            if value.is_initializer():
                if all(use.node in nodes and use.idx == index for use in value.uses()):
                    continue
            elif not marks.BATCH_STATISTICS.get(nodes[0]):
                continue
            name = fresh_name(f"{nodes[0].name or nodes[0].outputs[0].name}.{role}")
            own = new_constant(tensor.numpy(), name)
            marks.COPY_OF.set(own, value.name or "")
            graph.register_initializer(own)
            for node in nodes:
                node.replace_input_with(index, own)
