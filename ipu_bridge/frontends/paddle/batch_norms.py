"""Which of a live layer's BatchNorms train, and which rest."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from ipu_bridge.dialect import marks


def mark_modes(graph: ir.Graph, resting: Collection[str], layer_trains: bool) -> None:
    """`resting` names the statistics of sublayers in eval(), whose mode the export can lose.

    A layer that is in eval() as a whole is trained all the same, but does not insist on it.
    """
    for node in graph.all_nodes():
        if node.op_type == "BatchNormalization" and not node.attributes.get_int("training_mode"):
            if marks.GLOBAL_STATISTICS.get(node) or any(
                v.name in resting for v in node.inputs if v
            ):
                marks.BATCH_STATISTICS.set(node, False)
            elif layer_trains:
                marks.BATCH_STATISTICS.set(node, True)
