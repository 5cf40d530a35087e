"""Passes that give the device less work for the same result. Training graphs get none of them.

A pass that makes a weight decides from weights and structure alone, never from the number of rows
or positions, so that the graphs for several shapes still share it. The one exception is that
products with very large results stay apart, since fitting on the device matters more.
"""

from ipu_bridge.lowering.passes.savings.division import multiply_by_reciprocals
from ipu_bridge.lowering.passes.savings.guards import drop_softmax_guards
from ipu_bridge.lowering.passes.savings.rms_norm import choose_rms_norm_forms
from ipu_bridge.lowering.passes.savings.rotary import shorten_rotations
from ipu_bridge.lowering.passes.savings.scales import fold_attention_scales
from ipu_bridge.lowering.passes.savings.siblings import join_sibling_products
from ipu_bridge.lowering.passes.savings.views import simplify_views

__all__ = [
    "choose_rms_norm_forms",
    "drop_softmax_guards",
    "fold_attention_scales",
    "join_sibling_products",
    "multiply_by_reciprocals",
    "shorten_rotations",
    "simplify_views",
]
