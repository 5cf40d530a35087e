"""Passes that make a graph one that PopART differentiates, and differentiates rightly."""

from ipu_bridge.lowering.passes.training.forms import avoid_wrong_gradients, differentiable_forms
from ipu_bridge.lowering.passes.training.partial_gradients import complete_gradients
from ipu_bridge.lowering.passes.training.steps import detach_steps

__all__ = ["avoid_wrong_gradients", "complete_gradients", "detach_steps", "differentiable_forms"]
