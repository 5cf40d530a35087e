"""Passes that replace several dialect nodes by fewer, with the same meaning.

They work in place, match through producers and uses, and take time linear in the graph. A value
with a reader outside the pattern stops the match, so that nothing is computed twice.
"""

from ipu_bridge.lowering.passes.fusion.activations import fuse_activations
from ipu_bridge.lowering.passes.fusion.layer_norm import fuse_layer_norm
from ipu_bridge.lowering.passes.fusion.linear import fuse_linear
from ipu_bridge.lowering.passes.fusion.no_ops import drop_no_ops
from ipu_bridge.lowering.passes.fusion.weights import fold_into_weights

__all__ = ["drop_no_ops", "fold_into_weights", "fuse_activations", "fuse_layer_norm", "fuse_linear"]
