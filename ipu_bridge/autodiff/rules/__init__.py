"""The gradient rules, a module for each family."""

from ipu_bridge.autodiff.rules import elementwise, movement, norms, products, recurrent, reductions

__all__ = ["elementwise", "movement", "norms", "products", "recurrent", "reductions"]
