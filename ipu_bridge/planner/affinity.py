"""Steps that belong on the IPU of a large tensor, wherever they come in the order.

PopART keeps a tensor on one IPU, and sends all of it to any other reader in every micro-batch.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import onnx_ir as ir

from ipu_bridge.dialect.operators import MATRIX_PRODUCTS
from ipu_bridge.dialect.values import is_constant, nbytes, same_constant
from ipu_bridge.planner.steps import Buffer, Step, Steps

_MOST_BYTES_SENT = 2**16  # a smaller constant crosses a link in a few microseconds


def followers(steps: Steps) -> dict[Step, Step]:
    """Each step that should run on the IPU of another, with that other. A pipeline can have none.

    A view of state goes with the first step that computes with the state. A lookup in tied
    embeddings goes with the product that has the same table.
    """
    readers, found = _computing_readers(steps), {}
    for step in steps.forward:
        table = step.reads[0] if step.reads else None
        if table is None or table not in readers:
            continue
        if not step.kernels and table in steps.state:
            found[step] = readers[table][0]
        elif step.node.op_type == "Gather" and table.is_weight and table.size > step.writes[0].size:
            products = (s for s in readers[table] if s.node.op_type in MATRIX_PRODUCTS)
            if product := next(products, None):
                found[step] = product
    return found


def dividing_state(steps: Steps) -> set[Step]:
    """The steps after which a cut would part the readers of a cache, or of unchanged state."""
    place = {step: index for index, step in enumerate(steps.forward)}
    return {
        step
        for buffer, readers in _computing_readers(steps).items()
        if buffer in steps.state and not buffer.is_replaced
        for step in steps.forward[place[readers[0]] : place[readers[-1]]]
    }


def repeat_shared_constants(graph: ir.Graph, ipus: Mapping[ir.Node, int]) -> None:
    """Give each IPU its own name for a large constant that several read. The array stays one."""
    for name, value in list(graph.initializers.items()):
        if not is_constant(value) or nbytes(value) <= _MOST_BYTES_SENT:
            continue
        uses = [use for use in value.uses() if use.node in ipus]
        for ipu in sorted({ipus[use.node] for use in uses})[1:]:
            graph.register_initializer(own := same_constant(value, f"{name}/ipu{ipu}"))
            for node, index in uses:
                if ipus[node] == ipu:
                    node.replace_input_with(index, own)


def _computing_readers(steps: Steps) -> dict[Buffer, list[Step]]:
    readers = defaultdict(list)
    for step in steps.forward:
        for buffer in step.reads if step.kernels else ():
            readers[buffer].append(step)
    return dict(readers)
