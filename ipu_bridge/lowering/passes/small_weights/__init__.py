"""Keep weights of 8 bits or fewer that small on the device."""

from ipu_bridge.lowering.passes.small_weights.integer_products import scale_before_integer_products
from ipu_bridge.lowering.passes.small_weights.pieces import expand_in_pieces
from ipu_bridge.lowering.passes.small_weights.rounding import quantize_weights

__all__ = ["expand_in_pieces", "quantize_weights", "scale_before_integer_products"]
