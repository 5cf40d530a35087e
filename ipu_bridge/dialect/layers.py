"""Where the source model's layers are found in a lowered graph."""

from __future__ import annotations

from typing import NamedTuple


class Layer(NamedTuple):
    """One result of a source node. Those that were folded or fused away have no entry."""

    name: str  # the node's; for its second and later results, the tensor's
    op_type: str
    tensor: str  # in the source
    dtype: str  # in the source
    value: str = ""  # in the lowered graph
    is_mask: bool = False  # it only feeds a softmax, so clamping its huge values does no harm
