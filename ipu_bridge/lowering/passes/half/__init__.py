"""Choose between half precision and float32 for every node, from the graph alone.

`estimates` says what is known of a value, and `forward` works that out for each. `uses` says what
a value can be needed for, and `backward` works that out. `regions` keeps in float32 what half
precision would spoil for its use, and `conversion` edits the graph. Each is linear in the graph.
"""

from ipu_bridge.lowering.passes.half.backward import feeding_only_softmax
from ipu_bridge.lowering.passes.half.conversion import choose_precision

__all__ = ["choose_precision", "feeding_only_softmax"]
