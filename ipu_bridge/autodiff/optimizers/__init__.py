"""The optimizers, and their updates as graphs. PopART's own optimizers can compute each of them."""

from ipu_bridge.autodiff.optimizers.adam import LAMB, Adam, AdamW
from ipu_bridge.autodiff.optimizers.base import Optimizer
from ipu_bridge.autodiff.optimizers.groups import Groups
from ipu_bridge.autodiff.optimizers.rmsprop import RMSprop
from ipu_bridge.autodiff.optimizers.sgd import SGD

__all__ = ["LAMB", "SGD", "Adam", "AdamW", "Groups", "Optimizer", "RMSprop"]
