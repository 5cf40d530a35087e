"""Undo what exporters do to an ONNX file that is harmless in inference, but not in training."""

from __future__ import annotations

import logging

import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

_log = logging.getLogger("ipu_bridge")


def prepare_for_training(model: ir.Model) -> list[str]:
    """Change the model in place, and return the statistics that the file holds still."""
    graph = model.graph
    if not any(map(_is_float, graph.initializers.values())):
        # Some exporters write weights as Constant nodes.
        LiftConstantsToInitializersPass(size_limit=1)(model)
    if model.producer_name == "pytorch":
        _separate_equal_weights(graph)
    return _to_inference_mode(graph)


def _is_float(value: ir.Value | None) -> bool:
    tensor = value.const_value if value else None
    return tensor is not None and tensor.dtype.is_floating_point()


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


def _to_inference_mode(graph: ir.Graph) -> list[str]:
    """The trainer chooses the mode, and the trained model is for inference."""
    held_still, any_trains = [], False
    for node in list(graph.all_nodes()):
        if node.op_type == "Dropout" and len(node.inputs) > 2:
            node.resize_inputs(2)
        elif node.op_type == "BatchNormalization":
            extra = node.outputs[1:]
            if not (node.attributes.get_int("training_mode") or any(v.name for v in extra)):
                held_still += [v.name or "" for v in node.inputs[3:] if v and v.is_initializer()]
                continue
            any_trains = True
            if not any(value.uses() or value.is_graph_output() for value in extra):
                node.attributes.pop("training_mode", None)
                node.resize_outputs(1)
    return held_still if any_trains else []
